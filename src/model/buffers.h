// The memory of a pass: what all layers share, and what a layer keeps for its backward pass.
#pragma once

#include "core/arena.h"
#include "mxfour/training.h"

namespace mxfour::model {

/// Experts and adapters take so many rows at once, which bounds their scratch.
constexpr int kMaxRangeTokens = 8192;

/// A plan's words begin with these arrays, each with an entry for every token.
enum TokenWords { kTokens, kPositions, kWanted, kZeros, kOnes, kTokenArrays };

inline int64_t first_word(TokenWords array, int tokens) {
  return array * round_up(int64_t{tokens}, 4);
}

enum Site { kQkv, kOut };

inline const std::optional<DenseLora>& lora_at(const LayerAdapter& adapter, Site site) {
  return site == kQkv ? adapter.qkv : adapter.out;
}

/// A layer's experts with the updates that an adapter has for them.
Experts adapted(const Experts& experts, const Adapter* adapter, int layer);

/// One layer's pass in training, and the memory that outlasts it.
struct Keeping {
  int layer;
  Keep keep;
  bool is_backward;
  Arena kept;
};

struct Buffers {
  Tensor x;       // the residual stream. In training, this and `turns` are the caller's
  Tensor middle;  // after the attention; only training needs it apart
  Tensor normed;
  Tensor branch;  // what the next norm adds to the stream
  Tensor turns;
  Tensor qkv;
  Tensor heads;
  std::optional<Tensor> log_totals;
  Tensor logits;  // the router's
  Routing routing;
  Tensor status;
  Tensor sums;                // of an adapted projection, before its rounding
  std::array<Tensor, 2> low;  // by site
  std::vector<Tensor> saved;  // by the experts, for each range
  std::span<std::byte> scratch;

  /// `least_scratch` is for what the forward pass does not run.
  Buffers(Arena& arena, const Model& model, const BatchSizes& sizes, Keeping* keeping = nullptr,
          int64_t least_scratch = 0);
};

/// The gradients between a layer's two ends. Rows start on 16-byte boundaries.
struct GradientBuffers {
  Tensor scaled;  // of a branch, if it has a scale
  Tensor more;    // the second part of an input's: an adapter's or the router's
  Tensor wide;    // of the heads, and then of qkv
  Tensor weights;
  Tensor logits;
  Tensor low;             // [T, ranks]
  Tensor low_transposed;  // of that, or of the forward pass's
  int64_t scratch_bytes = 0;

  GradientBuffers(Arena& arena, const Model& model, int layer, const BatchSizes& sizes,
                  const AttentionBackwardSizes& attention);
};

}  // namespace mxfour::model
