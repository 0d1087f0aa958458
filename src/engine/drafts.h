// When to draft, and how many of each sequence's guesses are worth checking. It knows no device.
//
// It goes by counts and never by a clock, so that ranks agree on every batch.
#pragma once

#include <array>

#include "mxfour/engine.h"

namespace mxfour::engine {

constexpr int kMaxAnchors = 64;  // more sequences than this get no blocks

/// A step's time, as the bytes that could be read in it.
struct StepCost {
  double fixed = 1;
  double experts = 0;  // all of them
  double share = 0;    // of those, which a row reads
  double row = 0;      // its arithmetic

  static StepCost of(const Model& model);
  [[nodiscard]] double operator()(int rows) const;
};

/// That a guess holds, if those before it have: by its evidence.
class Odds {
 public:
  void note(int evidence, bool has_held);
  [[nodiscard]] double of(int evidence) const;

 private:
  /// Of the latest hundred or so. Before any, the odds are even.
  struct Counts {
    double held = 1;
    double seen = 2;
  };

  std::array<Counts, kEvidenceLevels> counts_{};
};

struct DraftSettings {
  Drafter function{};  // NOLINT(readability-redundant-member-init): so that it may be left out
  int block_rows = 0;  // these three for a block drafter
  int block_guesses = 0;
  StepCost block_cost{};
  StepCost cost{};
  int length = 0;  // as EngineOptions::draft_tokens

  static DraftSettings of(const Model& model, const EngineOptions& options);
};

class Drafts : public DraftSettings {
 public:
  explicit Drafts(DraftSettings settings) : DraftSettings(std::move(settings)) {}

  [[nodiscard]] bool is_on() const { return function || block_rows > 0; }

  /// Of a guess at this `place` of its draft, checked or not.
  void note(const Guess& guess, int place, bool has_held);

  /// For a step with one of these drafts for each sequence: the lengths, with a sum of at most
  /// `rows`, that give the most tokens for the cost.
  [[nodiscard]] std::vector<int> lengths(std::span<const std::span<const Guess>> drafts,
                                         int rows) const;

  /// Whether so many sequences should get blocks now. Blocks that do not pay are tried again, less
  /// and less often.
  [[nodiscard]] bool wants_blocks(int sequences, int rows) const;
  void note_blocks(int sequences, int rows);
  void note_step() { ++waited_; }

 private:
  [[nodiscard]] bool blocks_pay(int sequences, int rows) const;

  Odds by_evidence_;
  Odds by_place_;
  int64_t waited_ = 0;  // steps since the latest blocks
  int patience_ = 1;
};

}  // namespace mxfour::engine
