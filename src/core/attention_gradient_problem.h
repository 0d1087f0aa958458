// Checked arguments of the attention's backward pass, and its work items.
//
// It first lays both sides of every text out in tiles: for each KV head the rows of its queries,
// by token and then by head, beside their results' gradients; and the keys beside their values.
// Then each tile meets those of the other side in turn, and sums its own gradient alone. So the
// scores are formed twice, and no sum is shared or depends on timing.
#pragma once

#include "core/attention_problem.h"

namespace mxfour {

enum Side { kQueries, kKeys };

constexpr int kTileRows = 64;
constexpr int kItemTiles = 2;  // neighbours on one side, which share the reading of the other

/// Rows past a text's end are zeros, with a log total of infinity.
struct GradientTile {
  Bf16* operands;  // [2][kTileRows][size]: queries and gradients, or keys and values
  int size;

  static MXFOUR_INLINE constexpr int bytes(int size) { return kTileRows * (4 * size + 8); }

  [[nodiscard]] MXFOUR_INLINE float* log_totals() const {
    return reinterpret_cast<float*>(operands + int64_t{2} * kTileRows * size);
  }

  /// Of each result with its gradient.
  [[nodiscard]] MXFOUR_INLINE float* dots() const { return log_totals() + kTileRows; }
};

/// A plan's words are the queries' items, and then the keys'.
struct alignas(16) GradientItem {
  int token;     // the text's first, in the batch
  int count;     // of its tokens
  int tiles[2];  // its first on each side, in the batch
  int first;     // the item's first tile, in the text
  int unused[3];
};

/// A text as one of its sides sees it. A row sees `width` of the other side's, up to last_seen().
struct SideOfText {
  Side side;
  int group;
  int rows;
  int other_rows;
  int width;

  MXFOUR_INLINE SideOfText(Side own, int heads_to_a_key, int count, int window)
      : side(own),
        group(heads_to_a_key),
        rows(own == kQueries ? count * group : count),
        other_rows(own == kQueries ? count : count * group),
        width((window < count ? window : count) * (own == kQueries ? 1 : group)) {}

  [[nodiscard]] MXFOUR_INLINE int last_seen(int row) const {
    return side == kQueries ? row / group : row * group + width - 1;
  }

  /// The other side's tiles that some of this side's meet.
  struct Meetings {
    int first;
    int end;
  };

  [[nodiscard]] MXFOUR_INLINE Meetings meetings(int tile, int tiles = 1) const {
    if (tile * kTileRows >= rows) return {};
    const int end_row = (tile + tiles) * kTileRows;
    const int first = last_seen(tile * kTileRows) + 1 - width;
    const int last = last_seen((end_row < rows ? end_row : rows) - 1);
    return {(first > 0 ? first : 0) / kTileRows,
            (last < other_rows ? last : other_rows - 1) / kTileRows + 1};
  }
};

struct AttentionGradientProblem {
  AttentionProblem forward;  // its arguments and results, without a plan or a cache
  float slope;               // of a score in q . k
  int items[2];
  const GradientItem* plan;
  const Bf16* grad_out;
  Bf16* grad_qkv;
  std::byte* tiles;

  [[nodiscard]] MXFOUR_INLINE const GradientItem& item(Side side, int64_t index) const {
    return plan[(side == kQueries ? 0 : items[kQueries]) + index];
  }

  [[nodiscard]] MXFOUR_INLINE SideOfText text(Side side, const GradientItem& of) const {
    return {side, forward.group, of.count, forward.window};
  }

  [[nodiscard]] MXFOUR_INLINE GradientTile tile(int64_t number, int kv_head) const {
    const int64_t at = (number * forward.kv_heads + kv_head) * GradientTile::bytes(forward.size);
    return {reinterpret_cast<Bf16*>(tiles + at), forward.size};
  }

  /// A row's token in the batch, and its query's or its key's place among that token's heads.
  struct Place {
    int64_t token;
    int head;
  };

  [[nodiscard]] MXFOUR_INLINE Place place(Side side, const GradientItem& of, int kv_head,
                                          int row) const {
    if (side == kKeys) return {of.token + row, forward.heads + kv_head};
    return {of.token + row / forward.group, kv_head * forward.group + row % forward.group};
  }

  [[nodiscard]] MXFOUR_INLINE const Bf16* gain(Side side) const {
    return side == kQueries ? forward.query_gain : forward.key_gain;
  }

  [[nodiscard]] MXFOUR_INLINE const Bf16* grad_of_result(int64_t token, int head) const {
    return grad_out + (forward.result(token, head) - forward.out);
  }

  [[nodiscard]] MXFOUR_INLINE Bf16* gradient(int64_t token, int head) const {
    return grad_qkv + (forward.query(token, head) - forward.qkv);
  }
};

}  // namespace mxfour
