#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "cpu/model_ops.h"

namespace mxfour::cpu {
namespace {

/// The greatest distance that the filters keep.
uint32_t limit_of(const Draw& draw, const std::vector<float>& logits, float largest) {
  std::vector<uint32_t> kept(logits.size());
  std::ranges::transform(logits, kept.begin(),
                         [&](float logit) { return draw.distance(logit, largest); });
  uint32_t limit = Draw::kWeightless;
  if (draw.top_k > 0) {
    std::nth_element(kept.begin(), kept.begin() + draw.top_k - 1, kept.end());
    limit = std::min(limit, kept[draw.top_k - 1]);
  }
  if (!(draw.top_p < 1)) return limit;
  std::erase_if(kept, [&](uint32_t distance) { return distance > limit; });
  std::sort(kept.begin(), kept.end());
  double weights = 0;
  for (const float logit : logits) weights += draw.weight(logit, largest);
  const auto mass = [&](uint32_t distance) {
    return Draw::mass(distance, static_cast<float>(weights));
  };
  uint32_t total = 0;
  for (const uint32_t distance : kept) total += mass(distance);
  uint32_t sum = 0;
  for (const uint32_t distance : kept) {
    sum += mass(distance);
    if (sum >= draw.share_of(total)) return distance;
  }
  return limit;
}

uint64_t best_bid(const Draw& draw, std::vector<float>& logits) {
  const auto count = static_cast<int>(logits.size());
  for (int i = 0; draw.is_edited() && i < count; ++i) logits[i] = draw.edited(i, logits[i]);
  const float largest = *std::ranges::max_element(logits);
  const uint32_t limit =
      draw.filters() ? std::min(limit_of(draw, logits, largest), draw.reach) : Draw::kFarthest;
  uint64_t best = 0;
  for (int i = 0; i < count; ++i) {
    if (draw.distance(logits[i], largest) > limit || draw.bound_on_bid(i, logits[i]) < best)
      continue;
    best = std::max(best, draw.bid(i, logits[i]));
  }
  return best;
}

void list_top(const Draw& draw, int vocabulary, float largest, float total) {
  std::vector<uint64_t> ranks(vocabulary);
  for (int i = 0; i < vocabulary; ++i) ranks[i] = ranking(draw.logit(i), i);
  std::ranges::partial_sort(ranks, ranks.begin() + draw.top, std::greater{});
  for (int i = 0; i < draw.top; ++i)
    draw.out[1 + i] = draw.score(ranked_index(ranks[i]), largest, total);
}

}  // namespace

void sample(const SampleProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, p.rows, [&](int64_t row) {
    const Draw draw(p, row);
    if (draw.is_idle()) return;
    std::vector<float> logits(p.vocabulary);
    for (int i = 0; i < p.vocabulary; ++i) logits[i] = draw.logit(i);
    const float largest = *std::ranges::max_element(logits);
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - largest);
    const auto total = static_cast<float>(sum);
    if (draw.top > 0) list_top(draw, p.vocabulary, largest, total);
    draw.finish(draw.given < 0 ? best_bid(draw, logits) : 0, largest, total);
  });
}

}  // namespace mxfour::cpu
