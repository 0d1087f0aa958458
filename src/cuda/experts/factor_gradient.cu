// A block takes 64 columns of one expert. Its warps take turns at 16 rows, which are the K of an
// mma, and their sums meet in shared memory.
#include "cuda/experts/lora.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kGroups = 8;  // of 8 columns

template <int kSlabs>
__global__ void __launch_bounds__(kWarps * 32) factor_gradient_kernel(const FactorGradient p) {
  __shared__ float4 parts[kWarps][kGroups][32];
  ptx::follow_previous_kernel();
  const int blocks = p.low.columns / (8 * kSlabGroups * kSlabs);  // for one set of columns
  const int slices = p.wide.columns / (8 * kGroups);
  const int first_slab = blockIdx.x % blocks * kSlabs;
  const int first_group = blockIdx.x / blocks % slices * kGroups;
  const int expert = blockIdx.x / blocks / slices;
  const int warp = threadIdx.x / 32;
  const int lane = ptx::lane_id();

  float sums[kSlabs][kGroups][4] = {};
  const int runs = __ldcg(&p.schedule.totals->runs);
  for (int index = find_first_run(p.schedule, expert); index < runs; ++index) {
    const Run run = load_run(p.schedule.runs + index);
    if (run.expert != expert) break;
    for (int first = 2 * warp; first < run.octets; first += 2 * kWarps) {
      uint32_t a[kSlabs][4];
      uint32_t b[kGroups][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int octet = first + half;
        const bool exists = octet < run.octets;
        const auto load = [&](const Panel& panel, int group) {
          const uint32_t* matrix = panel.matrices(run, group) + octet * Panel::kMatrixWords;
          return exists ? __ldcg(matrix + lane) : 0;
        };
        const Row* row = p.schedule.rows + (int64_t{run.first_octet} + octet) * kOctet + lane / 4;
        const float weight = p.weighted && exists ? __ldcg(&row->weight) : 1;
#pragma unroll
        for (int i = 0; i < kGroups; ++i) b[i][half] = load(p.wide, first_group + i);
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i) {
          const int group = (first_slab + i / 2) * kSlabGroups + i % 2;
          const uint32_t high = load(p.low, group);
          const uint32_t low = load(p.low, group + 2);
          a[i / 2][2 * half + i % 2] = pack_bf16(weight * (low_bf16(high) + low_bf16(low)),
                                                 weight * (high_bf16(high) + high_bf16(low)));
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i) a[i / 4][i % 4] = ptx::transpose(a[i / 4][i % 4]);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const uint32_t b0 = ptx::transpose(b[i][0]);
        const uint32_t b1 = ptx::transpose(b[i][1]);
#pragma unroll
        for (int s = 0; s < kSlabs; ++s) ptx::mma(sums[s][i], a[s], b0, b1);
      }
    }
  }

#pragma unroll
  for (int s = 0; s < kSlabs; ++s) {
    if (s > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      parts[warp][i][lane] = {sums[s][i][0], sums[s][i][1], sums[s][i][2], sums[s][i][3]};
    }
    __syncthreads();
    for (int i = warp; i < kGroups; i += kWarps) {
      float total[4] = {};
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float4 part = parts[w][i][lane];
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int rank = (first_slab + s) * kSlabRanks + k / 2 * 8 + lane / 4;
        const int column = factor_column(p.out, (first_group + i) * 8 + lane % 4 * 2 + k % 2);
        if (rank < p.out.rank && column < p.out.side) p.out.row(expert, rank)[column] = total[k];
      }
    }
  }
}

}  // namespace

void factor_gradient(const Stream& stream, const FactorGradient& parameters) {
  const int slabs = slabs_per_block(parameters.out.rank);
  const int64_t blocks = parameters.low.columns / (8 * kSlabGroups * slabs);
  const int slices = parameters.wide.columns / (8 * kGroups);
  stream.launch(slabs == 1 ? factor_gradient_kernel<1> : factor_gradient_kernel<2>,
                {.x = blocks * slices * parameters.experts, .threads = kWarps * 32}, parameters);
}

}  // namespace mxfour::cuda
