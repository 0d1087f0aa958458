// DFlash and DSpark: a few layers that guess a block of tokens in one pass.
//
// The anchor is a text's newest token, which the target has yet to run. The layers take it and some
// masks as one Role::kBlock. The keys before it come from the target's hidden states alone.
#pragma once

#include "mxfour/drafting.h"
#include "mxfour/model.h"
#include "mxfour/sampling.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

/// Adds `logits` times a row of `tokens` to the logits of the place after that token.
struct MarkovHead {
  Tensor tokens;  ///< BF16 [V, R], and so is the next
  Tensor logits;
};

/// What a drafter has beside its layers.
struct BlockWeights {
  int rows = 0;  ///< Of a block, with the anchor
  int32_t mask = 0;

  /// DFlash's rows predict their own positions, so the anchor's is unused. DSpark's predict the
  /// next.
  bool predicts_next = true;

  std::vector<int> taps{};  ///< As in Pass
  Linear context;           ///< From the taps to the context, [H, taps H]
  Tensor context_gain;
  Linear keys;       ///< From the context to each layer's keys and values in turn
  Tensor key_gains;  ///< [layers, D]

  std::optional<MarkovHead> markov{};
  std::optional<Tensor> confidence{};  ///< FP32 [H + R + 1]: for the row, its `tokens` row, and 1
  std::shared_ptr<const Adapter> adapter{};
};

struct Anchor {
  int32_t token = 0;
  std::span<const int32_t> pages{};  ///< To the block's end

  /// The target's own for the logits at the anchor. The guesses share its noise, place by place.
  Choice choice{};
};

/// All that a draft's launches depend on.
struct DraftSizes {
  BatchSizes layers;
  int anchors = 0;
  int choice_words = 0;  ///< Of each draw
  int words = 0;

  bool operator==(const DraftSizes&) const = default;
};

struct DraftPlan {
  DraftSizes sizes;
  std::vector<int32_t> words;  ///< For the caller to copy to the device
};

/// Where a draft reads and writes. Rows go by place in the block, and then by anchor.
struct DraftPass {
  Tensor words;    ///< int32: the plan's
  Tensor cache;    ///< uint8 [pages * page_bytes()]
  Tensor logits;   ///< FP32 [guesses() * anchors, V], without the architecture's logit_scale
  Tensor guesses;  ///< int32 [guesses() * anchors, 2], as Guess
  std::optional<Tensor> compressed_head{};
};

/// Like the ops, it never allocates device memory or synchronises.
class BlockDrafter {
 public:
  /// The layers' embedding, head and logit_scale are the target's. A window counts the positions
  /// before the anchor, and only DeepSeek's layers may have one.
  BlockDrafter(Architecture architecture, ModelWeights layers, BlockWeights weights);

  [[nodiscard]] const Model& layers() const { return layers_; }
  [[nodiscard]] const BlockWeights& weights() const { return weights_; }
  [[nodiscard]] int guesses() const { return weights_.rows - (weights_.predicts_next ? 0 : 1); }

  /// Its cache has the page numbers of the target's layers of this kind.
  [[nodiscard]] LayerKind kind() const { return layers_.architecture().v4 ? kWindowed : kFull; }
  [[nodiscard]] int64_t page_bytes() const { return layers_.page_bytes(kind()); }

  /// Throws, naming what differs, unless it can draft for this model.
  void check(const Model& target) const;

  /// For the target's batch with at least so many `rows`, and a cache of so many `pages`.
  [[nodiscard]] std::vector<int32_t> plan_context(Batch batch, int pages, int rows = 0) const;
  [[nodiscard]] int64_t context_workspace_bytes(int tokens) const;

  /// Writes the keys of that batch's tokens, from its Pass::tapped.
  void remember(const Tensor& tapped, const Tensor& words, const Tensor& cache,
                const Context& context) const;

  /// Idle anchors fill up to `least`.
  [[nodiscard]] DraftPlan plan(std::span<const Anchor> anchors, int pages, int least = 0) const;
  [[nodiscard]] int64_t workspace_bytes(const DraftSizes& sizes) const;

  /// A guess's evidence is its confidence, in eighths, or without that head its place.
  void draft(const DraftSizes& sizes, const DraftPass& pass, const Context& context) const;

 private:
  Model layers_;
  BlockWeights weights_;
};

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
