// Drawing and scoring, which share their softmax.
#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "cpu/model_ops.h"

namespace mxfour::cpu {
namespace {

/// Calls note(token, its weight in the total).
template <class Note>
Softmax softmax_of(const std::vector<float>& logits, float sharpness, const Note& note) {
  Softmax softmax{*std::ranges::max_element(logits), 0, sharpness};
  double sum = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    const float weight = std::exp(softmax.exponent(logits[i]));
    note(i, weight);
    sum += weight;
  }
  softmax.total = static_cast<float>(sum);
  return softmax;
}

Softmax softmax_of(const std::vector<float>& logits, float sharpness) {
  return softmax_of(logits, sharpness, [](size_t, float) {});
}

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

void list_top(const Draw& draw, int vocabulary, const Softmax& softmax) {
  std::vector<uint64_t> ranks(vocabulary);
  for (int i = 0; i < vocabulary; ++i) ranks[i] = ranking(draw.logit(i), i);
  std::ranges::partial_sort(ranks, ranks.begin() + draw.top, std::greater{});
  for (int i = 0; i < draw.top; ++i) draw.out[1 + i] = draw.score(ranked_index(ranks[i]), softmax);
}

void score_row(const ScoreProblem& p, int64_t row) {
  float* given = p.logits + row * p.stride;
  std::vector<float> logits(p.vocabulary);
  for (int i = 0; i < p.vocabulary; ++i) logits[i] = given[i] * p.scale;
  std::vector<float> weights(p.vocabulary);
  const Softmax softmax =
      softmax_of(logits, p.sharpness, [&](size_t i, float weight) { weights[i] = weight; });
  const int target = p.target(row);
  const float target_logit = target < 0 ? quiet_nan() : logits[target];
  p.log_probs[row] = softmax.log_prob(target_logit);

  const float share = 1 / softmax.total;
  const auto log_prob = [&, log_total = std::log(softmax.total)](int i) {
    return softmax.exponent(logits[i]) - log_total;
  };
  FigureSums sums;  // in two stages, as one would lose the small terms
  for (int first = 0; (p.figures != nullptr || p.of_entropy) && first < p.vocabulary;
       first += kSampleChunk) {
    FigureSums own;
    for (int i = first; i < std::min(first + kSampleChunk, p.vocabulary); ++i)
      own.add(weights[i] * share, log_prob(i));
    sums = {sums.surprise + own.surprise, sums.log_probs + own.log_probs,
            sums.squares + own.squares};
  }
  if (p.figures != nullptr) p.figures[row] = sums.figures(softmax, p.vocabulary, target_logit);
  if (!p.has_slopes) return;

  std::vector<Bf16> slopes(p.vocabulary);
  for (int i = 0; i < p.vocabulary; ++i) {
    const float chance = weights[i] * share;
    slopes[i] =
        to_bf16(p.of_entropy ? slope_of_entropy(chance, log_prob(i), sums.surprise) : -chance);
  }
  if (target >= 0 && !p.of_entropy) slopes[target] = to_bf16(slope_of_target(p.log_probs[row]));
  std::memcpy(given, slopes.data(), slopes.size() * sizeof(Bf16));
}

}  // namespace

void score(const ScoreProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, p.rows, [&](int64_t row) { score_row(p, row); });
}

void sample(const SampleProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, p.rows, [&](int64_t row) {
    const Draw draw(p, row);
    if (draw.is_idle()) return;
    std::vector<float> logits(p.vocabulary);
    for (int i = 0; i < p.vocabulary; ++i) logits[i] = draw.logit(i);
    const Softmax softmax = softmax_of(logits, 1);
    const Softmax tempered = draw.tempers != 0 ? softmax_of(logits, draw.sharpness) : softmax;
    if (draw.top > 0) list_top(draw, p.vocabulary, softmax);
    const uint64_t best = draw.given < 0 ? best_bid(draw, logits) : 0;
    draw.out[0] = draw.score_of(best, softmax);
    if (draw.tempers != 0) draw.out[kTempered] = draw.score_of(best, tempered);
  });
}

}  // namespace mxfour::cpu
