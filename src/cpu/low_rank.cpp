#include "cpu/low_rank.h"

#include "mxfour/lora.h"

namespace mxfour::cpu {

void LowRank::shrink(SlotRows wide, const Factor& factor, Rows<float> low) const {
  if (factor.rank == 0) return;
  const std::vector<int>& sorted = multiplier_->sorted();
  parallel_for(*threads_, std::ssize(sorted), [&](int64_t row) {
    const int slot = sorted[row];
    const int expert = slots_->expert(slot);
    for (int rank = 0; rank < factor.rank; ++rank) {
      low[slot][rank] =
          multiplier_->kernels().dot(wide[slot], factor.row(expert, rank), factor.side);
    }
  });
}

void LowRank::expand(Rows<float> low, const Factor& factor, const Multiplier::Piece& piece) const {
  if (factor.rank == 0) return;
  const float* rows[Lora::kMaxRank];
  for (int rank = 0; rank < factor.rank; ++rank) rows[rank] = factor.row(piece.expert, rank);
  multiplier_->kernels().add_rows(rows, low[piece.slot], factor.rank, piece.first, piece.count,
                                  piece.sums);
}

void LowRank::gradient(Rows<float> low, SlotRows wide, bool weighted, const Factor& out) const {
  if (out.rank == 0) return;
  constexpr int kColumns = 256;
  constexpr int kRows = 24;  // so that their columns stay in L1 for all ranks
  const int slices = ceil_div(out.side, kColumns);
  parallel_for(*threads_, int64_t{slots_->experts} * slices, [&](int64_t task) {
    const auto expert = static_cast<int>(task / slices);
    const auto first = static_cast<int>(task % slices) * kColumns;
    const int columns = std::min(kColumns, out.side - first);
    for (int rank = 0; !out.is_added_to && rank < out.rank; ++rank) {
      std::fill_n(out.row(expert, rank) + first, columns, 0);
    }
    for (std::span<const int> own = multiplier_->slots_of(expert); !own.empty();) {
      const int count = std::min(kRows, static_cast<int>(own.size()));
      const float* rows[kRows];
      float multiples[kRows];
      for (int i = 0; i < count; ++i) rows[i] = wide[own[i]];
      for (int rank = 0; rank < out.rank; ++rank) {
        for (int i = 0; i < count; ++i) {
          multiples[i] = low[own[i]][rank] * (weighted ? slots_->weight(own[i]) : 1);
        }
        multiplier_->kernels().add_rows(rows, multiples, count, first, columns,
                                        out.row(expert, rank) + first);
      }
      own = own.subspan(count);
    }
  });
}

}  // namespace mxfour::cpu
