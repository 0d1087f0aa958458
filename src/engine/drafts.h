// How many of each sequence's guesses are worth checking. It knows no device.
//
// It goes by counts and never by a clock, so that ranks agree on every batch.
#pragma once

#include <array>

#include "mxfour/drafting.h"
#include "mxfour/model.h"

namespace mxfour::engine {

/// A step's time, as the bytes that could be read in it.
struct StepCost {
  double fixed = 1;
  double experts = 0;  // all of them
  double share = 0;    // of those, which a row reads
  double row = 0;      // its arithmetic

  static StepCost of(const Model& model);
  [[nodiscard]] double operator()(int rows) const;
};

class Odds {
 public:
  void note(const Guess& guess, bool has_held);

  /// That it holds, if those before it have.
  [[nodiscard]] double of(const Guess& guess) const;

 private:
  /// Of the latest hundred or so. Before any, the odds are even.
  struct Counts {
    double held = 1;
    double seen = 2;
  };

  std::array<Counts, kEvidenceLevels> counts_{};
};

/// For a step with one of these drafts for each sequence: the lengths, with a sum of at most
/// `rows`, that give the most tokens for the cost.
std::vector<int> draft_lengths(std::span<const std::span<const Guess>> drafts, const Odds& odds,
                               const StepCost& cost, int rows);

}  // namespace mxfour::engine
