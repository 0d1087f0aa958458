// The sampler. Many warps summarise a chunk of logits each. A block for each row then finishes the
// draw, and if it has filters, reads again only those chunks that can pass them.
#include "cuda/sampling/sample.h"
#include "cuda/sampling/sums.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kChunkWarps = 4;
constexpr int kThreads = kRowThreads;
constexpr int kBinBits = 10;  // a bin for each thread

using Count = uint32_t;  // of tokens, or of their mass

struct Parameters {
  SampleProblem problem;
  ChunkSummary* summaries;
};

__global__ void __launch_bounds__(32 * kChunkWarps) summarise_kernel(const Parameters parameters) {
  const auto& [p, summaries] = parameters;
  const int chunk = blockIdx.x * kChunkWarps + threadIdx.x / 32;
  ptx::follow_previous_kernel();
  const Draw draw(p, blockIdx.y);
  if (chunk >= p.chunks() || draw.is_idle()) return;
  Logits logits(draw, p.vocabulary, chunk);
  ChunkSummary own{.largest = logits.largest()};
  own.total = logits.total(own.largest, 1);
  if (draw.tempers != 0) own.tempered_total = logits.total(own.largest, draw.sharpness);
  own.largest_edited = draw.is_edited() ? logits.edit(draw).largest() : own.largest;
  if (!draw.filters()) {
    logits.for_each(
        [&](int token, float logit) { own.best = max(own.best, draw.bid(token, logit)); });
  } else if (draw.top_p < 1) {
    logits.for_each(
        [&](int, float logit) { own.edited_total += draw.weight(logit, own.largest_edited); });
  }
  own.best = Warp::max(own.best);
  own.edited_total = Warp::sum(own.edited_total);
  if (threadIdx.x % 32 == 0) summaries[int64_t{blockIdx.y} * p.chunks() + chunk] = own;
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

/// The best bid among the tokens that pass the filters. `nearest` is scratch for each chunk.
__device__ uint64_t best_filtered(const SampleProblem& p, const Draw& draw,
                                  const ChunkSummary* summaries, uint32_t* nearest) {
  const int chunks = p.chunks();
  float largest = -FLT_MAX;
  float weights = 0;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads)
    largest = fmaxf(largest, summaries[chunk].largest_edited);
  largest = max_over_block(largest);
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
    const ChunkSummary& own = summaries[chunk];
    weights += own.edited_total * draw.weight(own.largest_edited, largest);
    nearest[chunk] = draw.distance(own.largest_edited, largest);
  }
  weights = sum_over_block(weights);

  const auto for_each_near = [&](uint32_t limit, const auto& visit) {
    for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += kThreads / 32) {
      if (nearest[chunk] <= limit) Logits(draw, p.vocabulary, chunk).edit(draw).for_each(visit);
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
    limit = find_limit(
        limit, kAll, tokens, [&](uint32_t at) { return Draw::mass(at, weights); },
        [&](Count sum) { return draw.share_of(sum); });
  }
  limit = min(limit, draw.reach);
  uint64_t best = 0;
  for_each_near(limit, [&](int token, float logit) {
    if (draw.distance(logit, largest) <= limit) best = max(best, draw.bid(token, logit));
  });
  return best;
}

/// One warp takes the best token of the best chunk, again and again. `leaders` is scratch, for the
/// logit of each chunk's best token that is not yet listed.
__device__ void list_top(const SampleProblem& p, const Draw& draw, const ChunkSummary* summaries,
                         float* leaders, const Softmax& softmax) {
  for (int chunk = threadIdx.x; chunk < p.chunks(); chunk += 32)
    leaders[chunk] = summaries[chunk].largest;
  uint64_t last = ~uint64_t{0};
  for (int i = 0; i < draw.top; ++i) {
    __syncwarp();
    uint64_t leader = 0;
    for (int chunk = threadIdx.x; chunk < p.chunks(); chunk += 32)
      leader = max(leader, ranking(leaders[chunk], chunk));
    const int chunk = ranked_index(Warp::max(leader));
    const Logits logits(draw, p.vocabulary, chunk);
    const auto best_below = [&](uint64_t bound) {
      uint64_t own = 0;
      logits.for_each([&](int token, float logit) {
        if (token < p.vocabulary && ranking(logit, token) < bound)
          own = max(own, ranking(logit, token));
      });
      return Warp::max(own);
    };
    last = best_below(last);
    const uint64_t next = best_below(last);
    if (threadIdx.x != 0) continue;
    draw.out[1 + i] = draw.score(last == 0 ? 0 : ranked_index(last), softmax);
    leaders[chunk] = next == 0 ? -INFINITY : draw.logit(ranked_index(next));
  }
}

__global__ void __launch_bounds__(kThreads) draw_kernel(const Parameters parameters) {
  extern __shared__ uint32_t scratch[];  // a word for each chunk
  const SampleProblem& p = parameters.problem;
  const ChunkSummary* summaries = parameters.summaries + int64_t{blockIdx.x} * p.chunks();
  const auto fold = [&](float sharpness, float ChunkSummary::*total) {
    return fold_chunks(p.chunks(), sharpness, [&](int chunk) {
      return float2{summaries[chunk].largest, summaries[chunk].*total};
    });
  };
  const Draw draw(p, blockIdx.x);
  ptx::follow_previous_kernel();
  if (draw.is_idle()) return;

  uint64_t best = 0;
  for (int chunk = threadIdx.x; chunk < p.chunks(); chunk += kThreads)
    best = max(best, summaries[chunk].best);
  const Softmax softmax = fold(1, &ChunkSummary::total);
  if (draw.filters()) best = best_filtered(p, draw, summaries, scratch);
  best = max_over_block(best);
  if (threadIdx.x == 0) draw.out[0] = draw.score_of(best, softmax);
  if (draw.tempers != 0) {
    const Softmax tempered = fold(draw.sharpness, &ChunkSummary::tempered_total);
    if (threadIdx.x == 0) draw.out[kTempered] = draw.score_of(best, tempered);
  }
  if (draw.top > 0 && threadIdx.x < 32)
    list_top(p, draw, summaries, reinterpret_cast<float*>(scratch), softmax);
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
