#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "cpu/decoding.h"

namespace mxfour::cpu {
namespace {

/// The greatest distance that the filters keep.
uint32_t limit_of(const Draw& draw, int vocabulary, float largest) {
  std::vector<uint32_t> kept(vocabulary);
  for (int i = 0; i < vocabulary; ++i) kept[i] = draw.distance(draw.logits[i], largest);
  uint32_t limit = Draw::kWeightless;
  if (draw.top_k > 0) {
    std::nth_element(kept.begin(), kept.begin() + draw.top_k - 1, kept.end());
    limit = std::min(limit, kept[draw.top_k - 1]);
  }
  if (!(draw.top_p < 1)) return limit;
  std::erase_if(kept, [&](uint32_t distance) { return distance > limit; });
  std::sort(kept.begin(), kept.end());
  double weights = 0;
  for (int i = 0; i < vocabulary; ++i) weights += draw.weight(draw.logits[i], largest);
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

}  // namespace

void sample(const SampleProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, p.rows, [&](int64_t row) {
    if (p.positions[row] < 0) return;
    const Draw draw(p, row);
    const float largest = *std::max_element(draw.logits, draw.logits + p.vocabulary);
    const uint32_t limit = draw.filters() ? limit_of(draw, p.vocabulary, largest) : Draw::kFarthest;
    double total = 0;
    uint64_t best = 0;
    for (int i = 0; i < p.vocabulary; ++i) {
      total += std::exp(draw.logits[i] - largest);
      if (draw.distance(draw.logits[i], largest) <= limit)
        best = std::max(best, draw.bid(i, draw.logits[i]));
    }
    draw.finish(p, row, best, largest, static_cast<float>(total));
  });
}

}  // namespace mxfour::cpu
