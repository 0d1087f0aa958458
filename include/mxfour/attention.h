// Causal attention for a ragged batch, on a cache of pages. Tensors are contiguous.
//
// A token's result has the same bits in any batch, whether it comes alone or in a longer chunk.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

constexpr int kPageTokens = 32;

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int size = 0;    ///< Of a head: 32, 64 or 128
  int window = 0;  ///< How many keys a token sees, or 0 for all

  bool operator==(const AttentionShape&) const = default;
};

constexpr int kMaxDraftRows = 16;

/// What a sequence's new tokens are. The last two have pages, and at most kMaxDraftRows tokens.
enum class Role {
  kText,
  kDraft,  ///< The same bits, for tokens that may be taken back. No other sequence sees their keys.
  kBlock,  ///< A drafter's: each sees all of them, later ones too, and their keys need not last.
};

/// One sequence's new tokens. They follow those of the sequence before it in the batch.
struct Extent {
  int start = 0;  ///< The first one's position
  int count = 0;

  /// Entry i holds positions from i * kPageTokens. Those behind the window are not read. Without
  /// any, the sequence starts at 0 and nothing of it is kept.
  std::span<const int32_t> pages{};
  Role role = Role::kText;
};

/// All that the launches depend on, so one CUDA graph serves any plans with equal sizes.
struct AttentionSizes {
  AttentionShape shape;
  Device device;
  int tokens = 0;
  int steps = 0;      ///< Work items of single tokens, rounded up
  int chunks = 0;     ///< The other work items
  int partials = 0;   ///< Room for the parts of steps that several blocks share
  int own_pages = 0;  ///< For sequences that bring none

  bool operator==(const AttentionSizes&) const = default;
};

struct AttentionPlan {
  AttentionSizes sizes;
  std::vector<int32_t> words;  ///< For the caller to copy to the device
};

/// Serves every layer of this shape whose cache has `cache_pages`. The batch has at least `tokens`
/// rows: those after the last sequence are neither read nor written.
AttentionPlan plan_attention(const AttentionShape& shape, Device device,
                             std::span<const Extent> batch, int cache_pages, int tokens = 0);

struct Attention {
  /// BF16 [pages, KV heads, 2, kPageTokens * D]: keys, then values. On the host keys are [D][token]
  /// and values [token][D]. On a GPU both are 8 x 8 blocks [token][D], in the order [token / 8]
  /// [D / 8] for keys and [D / 8][token / 8] for values.
  Tensor cache;
  Tensor turns;  ///< BF16 [T, D]: each token's cosines, then sines, for the pairs (i, i + D / 2)
  float scale = 0;
  std::optional<Tensor> sinks{};       ///< BF16 [heads]
  std::optional<Tensor> query_gain{};  ///< BF16 [D]: an RMSNorm before the rotation
  std::optional<Tensor> key_gain{};
  float eps = 1e-6F;

  /// FP32 [T, heads], which attend() writes for attend_backward(): the binary logarithm of each
  /// softmax's sum. Only for sequences that bring no pages.
  std::optional<Tensor> log_totals{};
};

int64_t attention_workspace_bytes(const AttentionSizes& sizes);

/// Stores the keys and values of BF16 `qkv` [T, heads + 2 KV heads, D], and attends to give BF16
/// `out` [T, heads, D]. `words` (int32) is the plan's; kernels change it and change it back.
///
/// With any overlap, no kernel that may still be running writes `words` or the cache.
void attend(const Tensor& qkv, const Attention& attention, const AttentionSizes& sizes,
            const Tensor& words, const Tensor& out, const Context& context);

struct AttentionBackwardSizes {
  AttentionShape shape;
  Device device;
  int tokens = 0;
  int tiles = 0;
  std::array<int, 2> items{};
};

struct AttentionBackwardPlan {
  AttentionBackwardSizes sizes;
  std::vector<int32_t> words;  ///< For the caller to copy to the device
};

/// For whole texts of these `lengths`, laid end to end.
AttentionBackwardPlan plan_attention_backward(const AttentionShape& shape, Device device,
                                              std::span<const int> lengths);

int64_t attention_backward_workspace_bytes(const AttentionBackwardSizes& sizes);

/// From BF16 `grad_out`, shaped like attend()'s `out`, to BF16 `grad_qkv`, which may overlap it.
/// The result repeats from run to run, and does not depend on a text's neighbours. The cache is not
/// read.
void attend_backward(const Tensor& qkv, const Attention& attention,
                     const AttentionBackwardSizes& sizes, const Tensor& words, const Tensor& out,
                     const Tensor& grad_out, const Tensor& grad_qkv, const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
