#include "engine/drafts.h"

#include <algorithm>
#include <cmath>

namespace mxfour::engine {
namespace {

// The bytes that could be read while one row is multiplied by one weight.
constexpr double kGpuProduct = 0.02;  // 4 TB/s against 400 TFLOP/s
constexpr double kHostProduct = 0.5;  // with AVX2

constexpr double kLeastGain = 1.05;  // for which a GPU gives up running ahead of the host
constexpr double kFading = 0.99;

}  // namespace

StepCost StepCost::of(const Model& model) {
  if (!model.has_all_experts()) return {.row = 1};  // those outside are taken to cost by the row
  auto dense = static_cast<double>(model.weights().head.size());
  StepCost cost;
  for (const LayerWeights& layer : model.weights().layers) {
    const Tensor& gate_up = layer.experts.value().gate_up.data;
    dense += static_cast<double>(layer.qkv.weight.size() + layer.out.weight.size());
    cost.experts += static_cast<double>(gate_up.size() + layer.experts.value().down.data.size());
    cost.share = model.architecture().top_k / static_cast<double>(gate_up.shape[0]);
  }
  cost.fixed = 2 * dense;
  cost.row = (dense + 2 * cost.experts * cost.share) *
             (model.device().is_cuda() ? kGpuProduct : kHostProduct);
  return cost;
}

double StepCost::operator()(int rows) const {
  return fixed + experts * (1 - std::pow(1 - share, rows)) + row * rows;
}

void Odds::note(const Guess& guess, bool has_held) {
  auto& [held, seen] = counts_.at(guess.evidence);
  held = kFading * held + (has_held ? 1 : 0);
  seen = kFading * seen + 1;
}

double Odds::of(const Guess& guess) const {
  const auto& [held, seen] = counts_.at(guess.evidence);
  return held / seen;
}

std::vector<int> draft_lengths(std::span<const std::span<const Guess>> drafts, const Odds& odds,
                               const StepCost& cost, int rows) {
  struct Row {
    double chance;
    int sequence;
  };
  const int sequences = static_cast<int>(drafts.size());
  std::vector<Row> likeliest;
  for (int i = 0; i < sequences; ++i) {
    for (double chance = 1; const Guess& guess : drafts[i])
      likeliest.push_back({chance *= odds.of(guess), i});
  }
  std::ranges::stable_sort(likeliest, std::greater{}, &Row::chance);

  double tokens = sequences;
  double best = kLeastGain * tokens / cost(sequences);
  int taken = 0;
  for (int count = 1; count <= std::min<int64_t>(rows, std::ssize(likeliest)); ++count) {
    tokens += likeliest[count - 1].chance;
    if (const double rate = tokens / cost(sequences + count); rate > best) {
      best = rate;
      taken = count;
    }
  }
  std::vector<int> lengths(sequences);
  for (const Row& row : std::span(likeliest).first(taken)) ++lengths[row.sequence];
  return lengths;
}

}  // namespace mxfour::engine
