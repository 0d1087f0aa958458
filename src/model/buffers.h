// The memory of a pass: what all layers share, and what a layer keeps for its backward pass.
#pragma once

#include "model/connection.h"
#include "model/sites.h"

namespace mxfour::model {

/// Experts and adapters take so many rows at once, which bounds their scratch.
constexpr int kMaxRangeTokens = 8192;

/// A plan's words begin with these arrays, each with an entry for every token.
enum TokenWords { kTokens, kPositions, kWanted, kZeros, kOnes, kTokenArrays };

inline int64_t first_word(TokenWords array, int tokens) {
  return array * round_up(int64_t{tokens}, 4);
}

Tensor take(Arena& arena, const Model& model, DType type, int64_t rows, int64_t columns);

/// BF16, with rows on 16-byte boundaries.
Tensor take_aligned(Arena& arena, const Model& model, int64_t rows, int64_t columns);

/// DeepSeek-V4's attention works out its own.
inline int64_t turn_columns(const Architecture& architecture) {
  return architecture.v4 ? 0 : architecture.head_size;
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

/// What DeepSeek-V4 adds. An FP8 projection's input is held quantised.
struct V4Buffers {
  ConnectionBuffers connections;
  std::array<Tensor, 2> sums;  // of a layer's connections
  Tensor quantised;            // `normed`
  Tensor low_queries;
  Tensor queries;
  Tensor projected;
  Tensor index_queries;
  Tensor chosen;
  std::optional<Tensor> factors;
  std::optional<Tensor> pooled;
  ByKind<Tensor> pages;  // of one layer, for a batch that brings none
  Tensor narrow;
  Tensor attended;
  std::array<Tensor, 2> pres;  // V4.1's, of a layer's connections
  Tensor shared;
};

struct Buffers {
  Tensor x;       // the residual streams. In training, this and `turns` are the caller's
  Tensor middle;  // after the attention. It is `x` where the sum can be made in place
  Tensor normed;
  Tensor branch;  // what has yet to join the streams
  Tensor turns;
  Tensor qkv;
  Tensor heads;
  std::optional<Tensor> log_totals;
  Tensor logits;  // the router's
  Routing routing;
  Tensor status;
  Tensor gates;  // and up, of a shared expert or an MLP
  Tensor activation;
  Tensor sums;  // of an adapted projection, before its rounding
  BySite<Tensor> low;
  std::vector<Tensor> saved;  // by the experts, for each range
  V4Buffers v4;
  std::span<std::byte> scratch;

  /// `least_scratch` is for what the forward pass does not run.
  Buffers(Arena& arena, const Model& model, const BatchSizes& sizes, Keeping* keeping = nullptr,
          int64_t least_scratch = 0);
};

/// The attention's plan for a backward pass.
struct AttentionPlans {
  AttentionBackwardSizes dense;
  std::span<const int> lengths;
};

/// The gradients between a layer's two ends. Rows start on 16-byte boundaries.
struct GradientBuffers {
  Tensor scaled;  // of a branch, if it has a scale
  Tensor more;    // the second part of an input's: an adapter's or the router's
  Tensor qkv;     // which first holds the heads', but in DeepSeek-V4
  Tensor weights;
  Tensor logits;
  Tensor low;             // [T, ranks]
  Tensor low_transposed;  // of that, or of the forward pass's

  // DeepSeek-V4's
  Tensor result;  // a sublayer's
  Tensor normed;
  Tensor heads;
  Tensor inner;  // the input of `out`, `query` or `shared_down`
  Tensor outer;  // of `compressing` or `shared_up`

  int64_t scratch_bytes = 0;

  GradientBuffers(Arena& arena, const Model& model, int layer, const BatchSizes& sizes,
                  const AttentionPlans& attention);
};

}  // namespace mxfour::model
