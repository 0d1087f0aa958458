// The second half of a dense adapter. Both kernels add its ranks one by one, for the same bits.
#include "cuda/ptx/copy.cuh"
#include "cuda/reduce.cuh"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 2;
constexpr int kRanks = 32;

struct Parameters : ExpandProblem {
  bool runs_ahead;
};

/// A lane takes one value, and holds 32 ranks of B at a time.
__global__ void __launch_bounds__(32 * kWarps)
    expand_few_kernel(const __grid_constant__ Parameters p) {
  __shared__ __align__(16) float lows[kWarps][kRanks];
  auto& low = lows[threadIdx.x / 32];
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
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

  const int at = blockIdx.x * p.columns + column;
  const float sum = p.sums[at];
  float update = 0;
#pragma unroll 1
  for (int first = 0; first < p.rank; first += kRanks) {
    if (first > 0 || !p.runs_ahead) load_b(first);
    const int own = first + ptx::lane_id();
    __syncwarp();
    low[ptx::lane_id()] = own < p.rank ? p.low_at(blockIdx.x, column, own) : 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRanks; ++i) update = fmaf(low[i], b[i], update);
  }
  p.out[at] = to_bf16(sum + update);
}

constexpr int kTileWarps = 4;
constexpr int kTileTokens = 32;
constexpr int kStrips = 4;  // of 32 columns, that a warp takes in turn

/// A lane takes four columns of every fourth token.
__global__ void __launch_bounds__(32 * kTileWarps, 3)
    expand_many_kernel(const __grid_constant__ ExpandProblem p) {
  constexpr int kOwn = kTileTokens / 4;
  __shared__ __align__(16) float lows[kTileWarps][kTileTokens][kRanks + 4];
  auto& low = lows[threadIdx.x / 32];
  const int lane = ptx::lane_id();
  const auto token = [&](int i) -> int64_t {
    return min(blockIdx.x * kTileTokens + i, p.tokens - 1);
  };
  const int first_column = (blockIdx.y * kTileWarps + threadIdx.x / 32) * kStrips * 32;
  ptx::follow_previous_kernel();

#pragma unroll 1
  for (int strip = first_column; strip < min(first_column + kStrips * 32, p.columns); strip += 32) {
    const int column = strip + lane % 8 * 4;
    const bool has_low =
        strip != first_column && strip != p.ends[0] && strip != p.ends[1] && p.rank <= kRanks;
    float4 sums[kOwn];
    float4 updates[kOwn] = {};
#pragma unroll
    for (int t = 0; t < kOwn; ++t)
      sums[t] =
          *reinterpret_cast<const float4*>(p.sums + token(4 * t + lane / 8) * p.columns + column);
#pragma unroll 1
    for (int first = 0; first < p.rank; first += kRanks) {
      if (!has_low) {
        __syncwarp();
#pragma unroll 8
        for (int t = 0; t < kTileTokens; ++t)
          low[t][lane] = first + lane < p.rank ? p.low_at(token(t), strip, first + lane) : 0;
        __syncwarp();
      }
#pragma unroll 2
      for (int index = 0; index < min(kRanks, p.rank - first); index += 4) {
        float4 b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* row = p.b + (first + index + i) * p.columns + column;
          b[i] = first + index + i < p.rank ? *reinterpret_cast<const float4*>(row) : float4{};
        }
#pragma unroll
        for (int t = 0; t < kOwn; ++t) {
          const float4 four = *reinterpret_cast<const float4*>(&low[4 * t + lane / 8][index]);
          const float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float4 old = updates[t];
            updates[t] = {fmaf(factors[i], b[i].x, old.x), fmaf(factors[i], b[i].y, old.y),
                          fmaf(factors[i], b[i].z, old.z), fmaf(factors[i], b[i].w, old.w)};
          }
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kOwn; ++t) {
      sums[t] += updates[t];
      *reinterpret_cast<uint2*>(p.out + token(4 * t + lane / 8) * p.columns + column) = {
          pack_bf16(sums[t].x, sums[t].y), pack_bf16(sums[t].z, sums[t].w)};
    }
  }
}

}  // namespace

void expand(const ExpandProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  if (int64_t{p.tokens} * p.columns <= int64_t{2048} * stream.card().multiprocessors) {
    return stream.launch(
        expand_few_kernel,
        {.x = p.tokens, .y = ceil_div(p.columns, 32 * kWarps), .threads = 32 * kWarps},
        Parameters{p, stream.runs_ahead()});
  }
  stream.launch(expand_many_kernel,
                {.x = ceil_div(p.tokens, kTileTokens),
                 .y = ceil_div(p.columns, kTileWarps * kStrips * 32),
                 .threads = 32 * kTileWarps},
                p);
}

}  // namespace mxfour::cuda
