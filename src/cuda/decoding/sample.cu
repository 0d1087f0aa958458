// The sampler. Many warps summarise a chunk of logits each. A block for each row then finishes the
// draw, and if it has filters, reads again only those chunks that can pass them.
#include "cuda/decoding/decoding.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kChunkWarps = 4;
constexpr int kThreads = 1024;
constexpr int kOwn = kSampleChunk / 32;
constexpr int kBinBits = 10;  // a bin for each thread

using Count = uint32_t;  // of tokens, or of their mass

struct Parameters {
  SampleProblem problem;
  ChunkSummary* summaries;
};

/// A warp's visit(token, logit) for one chunk.
template <class Visit>
__device__ __forceinline__ void for_each_logit(const Draw& draw, int vocabulary, int chunk,
                                               const Visit& visit) {
  const int first = chunk * kSampleChunk + threadIdx.x % 32;
  float logits[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) logits[i] = draw.logits[min(first + 32 * i, vocabulary - 1)];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (first + 32 * i < vocabulary) visit(first + 32 * i, logits[i]);
  }
}

__global__ void __launch_bounds__(32 * kChunkWarps) summarise_kernel(const Parameters parameters) {
  const auto& [p, summaries] = parameters;
  const int chunk = blockIdx.x * kChunkWarps + threadIdx.x / 32;
  ptx::follow_previous_kernel();
  if (chunk >= p.chunks() || p.positions[blockIdx.y] < 0) return;
  const Draw draw(p, blockIdx.y);
  ChunkSummary own{0, -FLT_MAX, 0, 0};
  for_each_logit(draw, p.vocabulary, chunk, [&](int token, float logit) {
    own.largest = fmaxf(own.largest, logit);
    if (!draw.filters()) own.best = max(own.best, draw.bid(token, logit));
  });
  own.largest = Warp::max(own.largest);
  for_each_logit(draw, p.vocabulary, chunk, [&](int, float logit) {
    own.total += expf(logit - own.largest);
    if (draw.top_p < 1) own.scaled_total += draw.weight(logit, own.largest);
  });
  own = {Warp::max(own.best), own.largest, Warp::sum(own.total), Warp::sum(own.scaled_total)};
  if (threadIdx.x % 32 == 0) summaries[int64_t{blockIdx.y} * p.chunks() + chunk] = own;
}

template <class T>
__device__ T max_over_block(T value) {
  __shared__ T parts[kThreads / 32];
  parts[threadIdx.x / 32] = Warp::max(value);
  __syncthreads();
  return Warp::max(parts[threadIdx.x % 32]);
}

/// The sum of `own` over the threads through this one.
__device__ Count scan_block(Count own, Count& total) {
  __shared__ Count parts[kThreads / 32];
  own = scan_over_warp(own);
  if (threadIdx.x % 32 == 31) parts[threadIdx.x / 32] = own;
  __syncthreads();
  const Count through = scan_over_warp(parts[threadIdx.x % 32]);
  total = __shfl_sync(~0U, through, 31);
  return own + __shfl_sync(~0U, through, threadIdx.x / 32) - parts[threadIdx.x / 32];
}

/// The least distance, up to `limit`, within which the weights reach wanted(their total). It finds
/// kBinBits of that a pass, and leaves the bits after `passes` set.
///
/// items(limit, visit) calls visit(distance) for at least all those within the limit.
template <class Items, class Weight, class Wanted>
__device__ uint32_t find_limit(uint32_t limit, int passes, const Items& items, const Weight& weight,
                               const Wanted& wanted) {
  __shared__ Count bins[kThreads];
  __shared__ Count found[2];  // the bin, and what is still wanted from it
  uint32_t low = 0;
  Count left = 0;
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = max(32 - (pass + 1) * kBinBits, 0);
    bins[threadIdx.x] = 0;
    __syncthreads();
    items(limit, [&](uint32_t distance) {
      if (distance >= low && distance <= limit)
        atomicAdd(&bins[(distance - low) >> shift], weight(distance));
    });
    __syncthreads();
    const Count own = bins[threadIdx.x];
    Count total;
    const Count through = scan_block(own, total);
    if (pass == 0) left = wanted(total);
    if (total < left) return limit;
    if (through >= left && through - own < left)
      found[0] = threadIdx.x, found[1] = left - (through - own);
    __syncthreads();
    low += found[0] << shift;
    left = found[1];
    limit = min(limit, low + ((1U << shift) - 1));
  }
  return limit;
}

__global__ void __launch_bounds__(kThreads) draw_kernel(const Parameters parameters) {
  extern __shared__ uint32_t nearest[];  // each chunk's least distance
  const SampleProblem& p = parameters.problem;
  const int chunks = p.chunks();
  const ChunkSummary* summaries = parameters.summaries + int64_t{blockIdx.x} * chunks;
  const auto for_each_chunk = [&](const auto& visit) {
    for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) visit(chunk, summaries[chunk]);
  };
  ptx::follow_previous_kernel();
  if (p.positions[blockIdx.x] < 0) return;
  const Draw draw(p, blockIdx.x);

  float largest = -FLT_MAX;
  float total = 0;
  float weights = 0;
  uint64_t best = 0;
  for_each_chunk([&](int, const ChunkSummary& own) { largest = fmaxf(largest, own.largest); });
  largest = max_over_block(largest);
  for_each_chunk([&](int chunk, const ChunkSummary& own) {
    total += own.total * expf(own.largest - largest);
    weights += own.scaled_total * draw.weight(own.largest, largest);
    best = max(best, own.best);
    nearest[chunk] = draw.distance(own.largest, largest);
  });
  total = sum_over_block(total);

  if (draw.filters()) {
    const auto for_each_near = [&](uint32_t limit, const auto& visit) {
      for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += kThreads / 32) {
        if (nearest[chunk] <= limit) for_each_logit(draw, p.vocabulary, chunk, visit);
      }
    };
    const auto maxima = [&](uint32_t, const auto& visit) {
      for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) visit(nearest[chunk]);
    };
    const auto tokens = [&](uint32_t limit, const auto& visit) {
      for_each_near(limit, [&](int, float logit) { visit(draw.distance(logit, largest)); });
    };
    const auto one = [](uint32_t) { return Count{1}; };
    const auto top_k = [&](Count) { return draw.top_k; };
    constexpr int kAll = ceil_div(32, kBinBits);
    uint32_t limit = Draw::kWeightless;
    if (draw.top_k > 0)  // the k best chunks hold at least k tokens that are as good
      limit = find_limit(find_limit(limit, 1, maxima, one, top_k), kAll, tokens, one, top_k);
    if (draw.top_p < 1) {
      __syncthreads();
      weights = sum_over_block(weights);
      limit = find_limit(
          limit, kAll, tokens, [&](uint32_t at) { return Draw::mass(at, weights); },
          [&](Count sum) { return draw.share_of(sum); });
    }
    for_each_near(limit, [&](int token, float logit) {
      if (draw.distance(logit, largest) <= limit) best = max(best, draw.bid(token, logit));
    });
  }
  best = max_over_block(best);
  if (threadIdx.x == 0) draw.finish(p, blockIdx.x, best, largest, total);
}

}  // namespace

void sample(const SampleProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  const Parameters parameters{p, reinterpret_cast<ChunkSummary*>(context.workspace.data())};
  stream.launch(summarise_kernel,
                {.x = ceil_div(p.chunks(), kChunkWarps), .y = p.rows, .threads = 32 * kChunkWarps},
                parameters);
  stream.launch(draw_kernel, {.x = p.rows, .threads = kThreads, .shared_bytes = 4 * p.chunks()},
                parameters);
}

}  // namespace mxfour::cuda
