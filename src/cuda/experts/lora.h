// Low-rank updates, apart from the step that the product kernel takes itself (expand.cuh).
//
// The tensor cores read BF16, so an FP32 value enters them as two: its nearest BF16, and the
// nearest BF16 to the remainder. Ranks are handled 16 at a time, as slabs. In a panel of low-rank
// rows a slab is 32 columns: its 16 high parts, then its 16 low parts.
#pragma once

#include "cuda/experts/panel.h"

namespace mxfour::cuda {

constexpr int kSlabRanks = 16;
constexpr int kSlabGroups = 4;  // of 8 columns

/// How many slabs one thread block takes. Two share the reading of the wide panel.
constexpr int slabs_per_block(int rank) { return rank > kSlabRanks ? 2 : 1; }

constexpr int low_rank_columns(int rank) {
  return 2 * round_up(rank, int64_t{kSlabRanks} * slabs_per_block(rank));
}

/// A factor's column for a panel's or a strip's. Those hold 8 of gate and then 8 of up, where a
/// gated factor has them alternate.
MXFOUR_INLINE int factor_column(const Factor& factor, int column) {
  return factor.gated ? column / 16 * 16 + column % 8 * 2 + column / 8 % 2 : column;
}

struct Shrink {
  Schedule schedule;
  Panel wide;
  Factor factor;
  Panel low;
};

/// low = wide . factor^T for every row, summed in an order that depends on the width alone.
void shrink(const Stream& stream, const Shrink& parameters);

struct FactorGradient {
  Schedule schedule;
  int experts;
  Panel low;
  Panel wide;
  bool weighted;  // by each row's routing weight
  Factor out;
};

/// out = low^T . wide over each expert's rows. It is reproducible if the rows have been ordered.
void factor_gradient(const Stream& stream, const FactorGradient& parameters);

}  // namespace mxfour::cuda
