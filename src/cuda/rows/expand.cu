// The second half of a dense adapter. A lane takes one column of a few tokens, and holds 32 ranks
// of B at a time.
#include "cuda/ptx/copy.cuh"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 2;
constexpr int kRanks = 32;

struct Parameters : ExpandProblem {
  bool runs_ahead;
};

template <int kTokens>
__global__ void __launch_bounds__(32 * kWarps) expand_kernel(const __grid_constant__ Parameters p) {
  __shared__ __align__(16) float lows[kWarps][kTokens][kRanks];
  auto& low = lows[threadIdx.x / 32];
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  const auto token = [&](int i) -> int64_t { return min(blockIdx.x * kTokens + i, p.tokens - 1); };
  float b[kRanks];
  const auto load_b = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRanks; ++i)
      b[i] = first + i < p.rank && column < p.columns ? p.b[(first + i) * p.columns + column] : 0;
  };
  if (p.runs_ahead) {
    ptx::start_next_kernel();
    load_b(0);
  }
  ptx::follow_previous_kernel();
  if (column >= p.columns) return;

  float sums[kTokens];
  float updates[kTokens] = {};
#pragma unroll
  for (int t = 0; t < kTokens; ++t) sums[t] = p.sums[token(t) * p.columns + column];
#pragma unroll 1
  for (int first = 0; first < p.rank; first += kRanks) {
    if (first > 0 || !p.runs_ahead) load_b(first);
    const int own = first + ptx::lane_id();
    __syncwarp();
#pragma unroll
    for (int t = 0; t < kTokens; ++t)
      low[t][ptx::lane_id()] = own < p.rank ? p.low_at(token(t), column, own) : 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTokens * kRanks; ++i)
      updates[i / kRanks] = fmaf(low[i / kRanks][i % kRanks], b[i % kRanks], updates[i / kRanks]);
  }
#pragma unroll
  for (int t = 0; t < kTokens; ++t)
    p.out[token(t) * p.columns + column] = to_bf16(sums[t] + updates[t]);
}

}  // namespace

void expand(const ExpandProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  const int tokens = p.tokens <= 4 ? 1 : 16;
  stream.launch(tokens == 1 ? expand_kernel<1> : expand_kernel<16>,
                {.x = ceil_div(p.tokens, tokens),
                 .y = ceil_div(p.columns, 32 * kWarps),
                 .threads = 32 * kWarps},
                Parameters{p, stream.runs_ahead()});
}

}  // namespace mxfour::cuda
