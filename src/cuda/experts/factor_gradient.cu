// A block takes 64 columns of one expert. Its warps take turns at 32 rows, which are the K of two
// mma, and their sums meet in shared memory.
//
// Lane 4g + c loads row g of the c-th 8 columns. So the w-th words of a warp's loads form an 8 x 8
// matrix whose columns 2c and 2c + 1 stand for 8c + 2w and the next.
#include "cuda/experts/lora.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/reduce.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kOctets = 4;  // in a warp's turn
constexpr int kColumns = 64;
constexpr int kMatrices = kColumns / 8;
static_assert(kMatrices == kWarps, "each warp finishes one matrix");

/// Two ranks of a row, as the A operand holds them.
__device__ __forceinline__ uint32_t weighted_pair(uint32_t high, uint32_t low, float weight) {
  return ptx::transpose(pack_bf16(weight * (low_bf16(high) + low_bf16(low)),
                                  weight * (high_bf16(high) + high_bf16(low))));
}

template <int kSlabs>
__device__ __forceinline__ void take_turn(const FactorGradient& p, const Run& run, int first,
                                          int first_slab, int first_group,
                                          float (&sums)[kSlabs][kMatrices][4]) {
  const int lane = ptx::lane_id();
  uint32_t wide[kOctets][kMatrices] = {};
  uint32_t low[kOctets][kSlabs][kSlabGroups] = {};
  float weights[kOctets];
#pragma unroll
  for (int j = 0; j < kOctets; ++j) {
    const int octet = first + j;
    const Row* row = p.schedule.rows + (int64_t{run.first_octet} + octet) * kOctet + lane / 4;
    weights[j] = p.weighted && octet < run.octets ? __ldcg(&row->weight) : 1;
    if (octet >= run.octets) continue;
#pragma unroll
    for (int i = 0; i < kMatrices; i += 4) {
      const auto* rows =
          reinterpret_cast<const uint4*>(p.wide.matrices(run, first_group + i + lane % 4));
      const uint4 v = __ldcg(rows + octet * kOctet + lane / 4);
      wide[j][i] = v.x, wide[j][i + 1] = v.y, wide[j][i + 2] = v.z, wide[j][i + 3] = v.w;
    }
#pragma unroll
    for (int i = 0; i < kSlabs * kSlabGroups; ++i) {
      const uint32_t* matrices = p.low.matrices(run, first_slab * kSlabGroups + i);
      low[j][i / kSlabGroups][i % kSlabGroups] =
          __ldcg(matrices + octet * Panel::kMatrixWords + lane);
    }
  }
#pragma unroll
  for (int j = 0; j < kOctets; j += 2) {
    uint32_t a[kSlabs][4];
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i) {
      const int octet = j + i / 2 % 2;
      const auto& groups = low[octet][i / 4];
      a[i / 4][i % 4] = weighted_pair(groups[i % 2], groups[i % 2 + 2], weights[octet]);
    }
#pragma unroll
    for (int i = 0; i < kMatrices; ++i) {
      const uint32_t b0 = ptx::transpose(wide[j][i]);
      const uint32_t b1 = ptx::transpose(wide[j + 1][i]);
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) ptx::mma(sums[s][i], a[s], b0, b1);
    }
  }
}

template <int kSlabs>
__global__ void __launch_bounds__(kWarps * 32, kSlabs == 1 ? 2 : 1)
    factor_gradient_kernel(const FactorGradient p) {
  const int blocks = p.low.columns / (8 * kSlabGroups * kSlabs);  // for one set of columns
  const int slices = p.wide.columns / kColumns;
  const int first_slab = blockIdx.x % blocks * kSlabs;
  const int first_column = blockIdx.x / blocks % slices * kColumns;
  const int expert = blockIdx.x / blocks / slices;
  const int warp = threadIdx.x / 32;
  const int lane = ptx::lane_id();
  const ExpertRows rows = find_rows(p.schedule, expert);  // the schedule is many kernels old
  ptx::follow_previous_kernel();

  float sums[kSlabs][kMatrices][4] = {};
  const int turns = ceil_div(rows.run_octets, kOctets);  // in a run
  for (int turn = warp;; turn += kWarps) {
    const Run run = rows.run(turn / turns);
    const int first = turn % turns * kOctets;
    if (first >= run.octets) break;
    take_turn(p, run, first, first_slab, first_column / 8, sums);
  }

#pragma unroll
  for (int s = 0; s < kSlabs; ++s) {
    if (s > 0) __syncthreads();
    const auto [x, y, z, w] = sum_across_warps(sums[s]);
    const float total[] = {x, y, z, w};
    const int pair = first_column + warp / 4 * 32 + lane % 4 * 8 + warp % 4 * 2;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int rank = (first_slab + s) * kSlabRanks + k / 2 * 8 + lane / 4;
      const int column = factor_column(p.out, pair + k % 2);
      if (rank >= p.out.rank || column >= p.out.side) continue;
      float& out = p.out.row(expert, rank)[column];
      out = p.out.is_added_to ? out + total[k] : total[k];
    }
  }
}

}  // namespace

void factor_gradient(const Stream& stream, const FactorGradient& parameters) {
  const int slabs = slabs_per_block(parameters.out.rank);
  const int64_t blocks = parameters.low.columns / (8 * kSlabGroups * slabs);
  const int slices = parameters.wide.columns / kColumns;
  stream.launch(slabs == 1 ? factor_gradient_kernel<1> : factor_gradient_kernel<2>,
                {.x = blocks * slices * parameters.experts, .threads = kWarps * 32}, parameters);
}

}  // namespace mxfour::cuda
