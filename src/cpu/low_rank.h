// The three products of a low-rank update, on rows of FP32.
#pragma once

#include "cpu/multiplier.h"

namespace mxfour::cpu {

/// Rows that several neighbouring slots may share, as a token's do.
struct SlotRows {
  Rows<float> rows;
  int slots_per_row = 1;

  float* operator[](int slot) const { return rows[slot / slots_per_row]; }
};

/// Each function does nothing for a factor of rank 0.
class LowRank {
 public:
  LowRank(const Multiplier& multiplier, const Slots& slots, const Threads& threads)
      : multiplier_(&multiplier), slots_(&slots), threads_(&threads) {}

  /// low = wide . factor^T for each local slot.
  void shrink(SlotRows wide, const Factor& factor, Rows<float> low) const;

  /// Adds low . factor to a piece's sums.
  void expand(Rows<float> low, const Factor& factor, const Multiplier::Piece& piece) const;

  /// out = low^T . wide over each expert's slots, in their order, times their weights if asked.
  void gradient(Rows<float> low, SlotRows wide, bool weighted, const Factor& out) const;

 private:
  const Multiplier* multiplier_;
  const Slots* slots_;
  const Threads* threads_;
};

}  // namespace mxfour::cpu
