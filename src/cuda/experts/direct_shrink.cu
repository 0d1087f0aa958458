// A block takes one slab of one slot, with the sums of shrink.cu.
#include "cuda/experts/direct.h"
#include "cuda/experts/factor.cuh"
#include "cuda/reduce.cuh"

namespace mxfour::cuda {
namespace {

/// The slab's share of a factor, as far as L2.
__device__ __forceinline__ void prefetch(const Factor& factor, int expert) {
  const int end = min(factor.rank, (blockIdx.y + 1) * kSlabRanks);
  for (int rank = blockIdx.y * kSlabRanks + threadIdx.x / 32; rank < end; rank += kShrinkWarps) {
    for (int column = ptx::lane_id() * 32; column < factor.side; column += 32 * 32)
      ptx::prefetch_line(factor.row(expert, rank) + column);
  }
}

__global__ void __launch_bounds__(kShrinkWarps * 32)
    shrink_kernel(const __grid_constant__ DirectShrink p) {
  __shared__ float parts[kShrinkWarps][kSlabRanks];
  const int slot = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int lane = ptx::lane_id();
  if (!p.knows_routing) ptx::follow_previous_kernel();
  const int expert = p.slots.expert(slot);
  if (p.slots.is_local(expert)) {
    prefetch(p.update.a, expert);
    prefetch(p.update.b, expert);
  }
  if (p.knows_routing) ptx::follow_previous_kernel();
  if (!p.slots.is_local(expert)) return;

  Factor factor = p.update.a;
  factor.gated = false;  // for the compiler
  const auto* row = reinterpret_cast<const uint4*>(p.in[slot / p.slots_per_row]);
  float sums[1][4] = {};
  constexpr int kBatch = 6;  // loads in flight
#pragma unroll 1
  for (int first = warp * 4; first < factor.side / 8; first += kBatch * kShrinkWarps * 4) {
    ShrinkingFactor a[kBatch];
    uint4 b[kBatch][1];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int group = first + i * kShrinkWarps * 4 + lane % 4;
      a[i] = ShrinkingFactor(factor, expert, blockIdx.y, group);
      b[i][0] = group < factor.side / 8 ? row[group] : uint4{};
    }
    ptx::keep_order();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) a[i].multiply(b[i], sums);
  }
  if (lane % 4 == 0) parts[warp][lane / 4] = sums[0][0], parts[warp][lane / 4 + 8] = sums[0][2];
  __syncthreads();
  if (threadIdx.x >= kSlabRanks) return;
  float total = 0;
#pragma unroll
  for (const auto& part : parts) total += part[threadIdx.x];
  p.low[slot][blockIdx.y * kSlabRanks + threadIdx.x] = total;
}

}  // namespace

void shrink_directly(const Stream& stream, const DirectShrink& parameters) {
  stream.launch(shrink_kernel,
                {.x = parameters.slots.count(),
                 .y = ceil_div(parameters.update.rank(), kSlabRanks),
                 .threads = kShrinkWarps * 32},
                parameters);
}

}  // namespace mxfour::cuda
