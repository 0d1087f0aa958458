#include "engine/drafts.h"

#include <algorithm>
#include <cmath>

#include "model/sites.h"

namespace mxfour::engine {
namespace {

// The bytes that could be read while one row is multiplied by one weight.
constexpr double kGpuProduct = 0.02;  // 4 TB/s against 400 TFLOP/s
constexpr double kHostProduct = 0.5;  // with AVX2

// And while a GPU goes through the launches of a layer, or waits for the host.
constexpr double kGpuLayer = 8e7;
constexpr double kGpuWait = 4e8;

constexpr double kLeastGain = 1.05;  // for which a GPU gives up running ahead of the host
constexpr double kFading = 0.99;
constexpr int kMostPatience = 512;

int level_of(int place) { return std::min(place, kEvidenceLevels - 1); }

/// `extra` is what any guess at all costs.
std::vector<int> best_lengths(std::span<const std::span<const Guess>> drafts, const Odds& odds,
                              const StepCost& cost, double extra, int rows) {
  struct Row {
    double chance;
    int sequence;
  };
  const int sequences = static_cast<int>(drafts.size());
  std::vector<Row> likeliest;
  for (int i = 0; i < sequences; ++i) {
    for (double chance = 1; const Guess& guess : drafts[i])
      likeliest.push_back({chance *= odds.of(guess.evidence), i});
  }
  std::ranges::stable_sort(likeliest, std::greater{}, &Row::chance);

  double tokens = sequences;
  double best = kLeastGain * tokens / cost(sequences);
  int taken = 0;
  for (int count = 1; count <= std::min<int64_t>(rows, std::ssize(likeliest)); ++count) {
    tokens += likeliest[count - 1].chance;
    if (const double rate = tokens / (cost(sequences + count) + extra); rate > best) {
      best = rate;
      taken = count;
    }
  }
  std::vector<int> lengths(sequences);
  for (const Row& row : std::span(likeliest).first(taken)) ++lengths[row.sequence];
  return lengths;
}

/// It runs in the middle of a commit, so a guess that is out of range ends its draft quietly.
Drafter checked(const Drafter& drafter, int64_t vocabulary) {
  if (!drafter) return {};
  return [=](std::span<const int32_t> tokens) noexcept {
    std::vector<Guess> draft = drafter(tokens);
    const auto is_wrong = [&](const Guess& guess) {
      return guess.token < 0 || guess.token >= vocabulary || guess.evidence < 0 ||
             guess.evidence >= kEvidenceLevels;
    };
    const int64_t valid = std::ranges::find_if(draft, is_wrong) - draft.begin();
    draft.resize(std::min<int64_t>(valid, kMaxDraftTokens));
    return draft;
  };
}

}  // namespace

StepCost StepCost::of(const Model& model) {
  const bool is_gpu = model.device().is_cuda();
  StepCost cost;
  double weights = 0;
  const auto add = [&](const Tensor& matrix) {
    weights += static_cast<double>(matrix.size());
    cost.fixed += static_cast<double>(matrix.size() * element_bytes(matrix.dtype));
  };
  add(model.weights().head);
  for (int i = 0; const LayerWeights& layer : model.weights().layers) {
    for (const DenseWeight& matrix : model::matrices_of(model, i++)) add(matrix.values);
    cost.fixed += is_gpu ? kGpuLayer : 0;
    if (const std::optional<Experts>& experts = layer.experts) {
      cost.experts += static_cast<double>(experts->gate_up.data.size() + experts->down.data.size());
      cost.share = model.architecture().top_k / static_cast<double>(experts->down.data.shape[0]);
    }
  }
  cost.row = (weights + 2 * cost.experts * cost.share) * (is_gpu ? kGpuProduct : kHostProduct);
  if (!model.has_all_experts()) cost.row += cost.fixed;  // those outside cost by the row
  return cost;
}

double StepCost::operator()(int rows) const {
  return fixed + experts * (1 - std::pow(1 - share, rows)) + row * rows;
}

void Odds::note(int evidence, bool has_held) {
  auto& [held, seen] = counts_.at(evidence);
  held = kFading * held + (has_held ? 1 : 0);
  seen = kFading * seen + 1;
}

double Odds::of(int evidence) const {
  const auto& [held, seen] = counts_.at(evidence);
  return held / seen;
}

DraftSettings DraftSettings::of(const Model& model, const EngineOptions& options) {
  DraftSettings settings{.function = checked(options.drafter, model.vocabulary()),
                         .cost = StepCost::of(model),
                         .length = options.draft_tokens};
  if (const std::shared_ptr<const BlockDrafter>& drafter = options.block_drafter) {
    settings.block_rows = drafter->weights().rows;
    settings.block_guesses = drafter->guesses();
    settings.block_cost = StepCost::of(drafter->layers());
    if (const std::optional<MarkovHead>& markov = drafter->weights().markov)
      settings.block_cost.fixed +=
          2.0 * static_cast<double>(markov->logits.size() * drafter->guesses());
    settings.block_cost.fixed += model.device().is_cuda() ? kGpuWait : 0;
  }
  return settings;
}

void Drafts::note(const Guess& guess, int place, bool has_held) {
  by_evidence_.note(guess.evidence, has_held);
  by_place_.note(level_of(place), has_held);
}

std::vector<int> Drafts::lengths(std::span<const std::span<const Guess>> drafts, int rows) const {
  if (length == 0) return best_lengths(drafts, by_evidence_, cost, 0, rows);
  std::vector<int> fixed;
  for (const std::span<const Guess> draft : drafts)
    rows -= fixed.emplace_back(std::min({length, rows, static_cast<int>(draft.size())}));
  return fixed;
}

bool Drafts::wants_blocks(int sequences, int rows) const {
  return block_rows > 0 && sequences > 0 && sequences <= kMaxAnchors &&
         (length > 0 || waited_ >= patience_ || blocks_pay(sequences, rows));
}

void Drafts::note_blocks(int sequences, int rows) {
  patience_ = blocks_pay(sequences, rows) ? 1 : std::min(2 * patience_, kMostPatience);
  waited_ = 0;
}

bool Drafts::blocks_pay(int sequences, int rows) const {
  std::vector<Guess> usual(block_guesses);
  for (int place = 0; place < block_guesses; ++place) usual[place].evidence = level_of(place);
  return best_lengths(std::vector<std::span<const Guess>>(sequences, usual), by_place_, cost,
                      block_cost(sequences * block_rows), rows)[0] > 0;
}

}  // namespace mxfour::engine
