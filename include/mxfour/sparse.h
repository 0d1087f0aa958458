// DeepSeek-V4's attention for a ragged batch, on a cache of pages.
//
// All heads share one set of keys, which are the values too. A token sees those of its window, and
// the entries that a compressor has pooled from groups of `ratio` tokens: at ratio 128 all of them,
// and at ratio 4 those that an indexer scores highest, with ties to the earlier one. Its result has
// the same bits in any batch and any chunking.
#pragma once

#include "mxfour/attention.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

constexpr int kTurnedPairs = 32;  ///< The last of a head, each of two neighbours
constexpr int kIndexSize = 128;   ///< Of the indexer's heads
constexpr int kFineRatio = 4;
constexpr int kCoarseRatio = 128;

struct SparseShape {
  int heads = 0;        ///< A multiple of 4
  int size = 0;         ///< Of a head: 128 or 512
  int window = 0;       ///< At least kCoarseRatio
  int index_heads = 0;  ///< At most 64
  int top_k = 0;

  /// Keys are FP8 but for their turned pairs, and the indexer works on MXFP4 after a Hadamard
  /// transform, as in the reference. Otherwise all are BF16.
  bool quantised = true;

  /// For V4.1's drafter, which is not `quantised`: queries have no norm, and all of a key passes
  /// through qdq() in blocks of 32.
  bool is_v41 = false;

  bool operator==(const SparseShape&) const = default;
};

/// What one layer has in a page of kPageTokens positions. `ratio` is 0 for a window alone.
struct SparsePageBytes {
  int64_t full;      ///< The entries that end in it
  int64_t windowed;  ///< Its tokens' keys, and the compressors' state
};

SparsePageBytes sparse_page_bytes(const SparseShape& shape, int ratio);

/// The columns of SparseRows::projected.
int64_t sparse_projections(const SparseShape& shape, int ratio);

/// The compressors' state is a sum, which cannot take a token back. So a draft leaves it after each
/// token but its last in spare windowed pages, and the sequence goes on from one of those.
struct Trail {
  int first = -1;    ///< The first token's page, which the others' follow; or negative
  int resumes = -1;  ///< The page that has the state before these tokens, unless that is their own
};

/// One sequence's new tokens, as in Extent. Either all of a batch bring pages, or none does, and
/// likewise all are blocks or none is. A block's window ends with its last token.
struct SparseExtent {
  int start = 0;
  int count = 0;
  std::span<const int32_t> full{};
  std::span<const int32_t> windowed{};
  Role role = Role::kText;
  Trail trail{};
};

/// All that the launches depend on, so one CUDA graph serves any plans with equal sizes.
struct SparseSizes {
  SparseShape shape;
  Device device;
  int tokens = 0;
  int pieces = 0;           ///< Of sequences, each within a page
  bool has_chunks = false;  ///< of more than one token
  bool has_blocks = false;
  int scored = 0;  ///< Room for a token's index scores, or 0 if all take every entry
  int pages = 0;   ///< Of each kind, which a batch that brings none must be given

  bool operator==(const SparseSizes&) const = default;
};

struct SparsePlan {
  SparseSizes sizes;
  std::vector<int32_t> words;  ///< For the caller to copy to the device
};

/// Serves the layers of every ratio, for a cache of so many full and windowed `pages`. The batch
/// has at least `tokens` rows: those after the last sequence are neither read nor written.
SparsePlan plan_sparse(const SparseShape& shape, Device device, std::span<const SparseExtent> batch,
                       std::array<int, 2> pages, int tokens = 0);

/// FP32. Its width W is the size of what it makes, or at ratio 4 twice that.
struct Compressor {
  Tensor bias;  ///< [ratio, W], for the gates
  Tensor gain;  ///< Of its norm
};

/// One layer.
struct SparseAttention {
  int ratio = 0;
  std::array<float, kTurnedPairs> frequencies{};
  float eps = 1e-6F;
  Tensor key_gain{};  ///< FP32 [D]
  Tensor sinks{};     ///< FP32 [heads]
  std::optional<Compressor> compressor{};
  std::optional<Compressor> indexer{};
  Tensor full{};  ///< uint8 [pages, sparse_page_bytes()], and so is the next
  Tensor windowed{};
};

/// One pass's tensors. Only `keys` and `projected` may have rows that lie apart.
struct SparseRows {
  Tensor words;    ///< int32: the plan's
  Tensor queries;  ///< BF16 [T, heads, D]
  Tensor keys;     ///< BF16 [T, D], before their norm
  Tensor out;      ///< BF16 [T, heads, D], turned back

  /// FP32 [T, sparse_projections()]: the compressor's values and gates, and at ratio 4 the
  /// indexer's, and then the weights of its heads
  std::optional<Tensor> projected{};

  /// At ratio 4, if sizes.scored: BF16 [T, index heads, kIndexSize], and int32 [T, top_k], which
  /// gets the entries of each token that has more than that, in their order.
  std::optional<Tensor> index_queries{};
  std::optional<Tensor> chosen{};

  // For a backward pass, FP32.
  std::optional<Tensor> factors{};     ///< [T, heads], of the queries' norms
  std::optional<Tensor> pooled{};      ///< [T / ratio + 1, 2, D]: sums, and logarithms of totals
  std::optional<Tensor> log_totals{};  ///< [T, heads]
};

/// Writes the keys and the entries to the cache, and normalises and turns the queries in place.
void sparse_store(const SparseAttention& layer, const SparseSizes& sizes, const SparseRows& rows,
                  const Context& context);

/// For the index scores, at most 128 MiB, or for all scores of a few tokens.
int64_t sparse_workspace_bytes(const SparseSizes& sizes);

/// Follows sparse_store(). Writes `chosen`, `out` and `log_totals`.
void sparse_attend(const SparseAttention& layer, const SparseSizes& sizes, const SparseRows& rows,
                   const Context& context);

/// BF16, with rows that may lie apart in the last two. A choice has no gradient.
struct SparseGradients {
  Tensor queries;                     ///< It comes as that of `out`.
  Tensor keys;                        ///< [T, D]
  std::optional<Tensor> projected{};  ///< [T, 2 W], of the compressor's columns
};

int64_t sparse_backward_workspace_bytes(const SparseSizes& sizes, int ratio,
                                        std::span<const int> lengths);

/// For whole texts of these `lengths` that brought no pages, with the cache and the rows as the
/// forward pass left them. The result repeats from run to run.
void sparse_backward(const SparseAttention& layer, const SparseSizes& sizes, const SparseRows& rows,
                     std::span<const int> lengths, const SparseGradients& gradients,
                     const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
