#include <algorithm>

#include "ops/sparse_arguments.h"

namespace mxfour {
namespace {

constexpr int64_t kMaxScores = int64_t{1} << 26;
constexpr int kMaxSplitHeads = 512;

/// How many tokens' index scores exist at a time.
int scored_tokens(const SparseSizes& sizes) {
  return static_cast<int>(std::min<int64_t>(sizes.tokens, kMaxScores / std::max(sizes.scored, 1)));
}

/// A GPU keeps all the scores of a few tokens between two kernels.
int64_t split_score_bytes(const SparseSizes& sizes) {
  const int64_t heads = int64_t{sizes.tokens} * round_up(sizes.shape.heads, 16);
  if (!sizes.device.is_cuda() || heads > kMaxSplitHeads) return 0;
  return element_bytes(DType::kFloat32) * heads *
         std::max(sparse::most_seen(sizes, kFineRatio), sparse::most_seen(sizes, kCoarseRatio));
}

}  // namespace

sparse::Problem checked(const Arguments& arguments, const SparseAttention& layer,
                        const SparseSizes& sizes, const SparseRows& rows) {
  const auto [heads, size, window, index_heads, top_k, quantised, is_v41] = sizes.shape;
  const int64_t tokens = sizes.tokens;
  sparse::Problem p{};
  static_cast<sparse::Layout&>(p) = checked_layout(sizes.shape, layer.ratio);
  if (layer.compressor.has_value() != (p.ratio != 0) || layer.indexer.has_value() != p.is_fine() ||
      rows.projected.has_value() != (p.ratio != 0))
    fail(kSparse, "a ratio needs a compressor and its projections, and ratio 4 an indexer too");
  const auto floats = [&](std::string_view name, const std::optional<Tensor>& tensor,
                          Arguments::Shape shape) {
    return tensor ? arguments.aligned<float>(name, *tensor, DType::kFloat32, shape) : nullptr;
  };
  const auto values = [&](std::string_view name, const Tensor& tensor, int count, int each) {
    return arguments.aligned<Bf16>(name, tensor, DType::kBFloat16, {tokens, count, each});
  };
  const auto pages = [&](std::string_view name, const Tensor& tensor, int bytes) {
    if (tensor.shape[0] < sizes.pages) fail(kSparse, "the plan needs ", sizes.pages, " pages");
    return arguments.aligned<uint8_t>(name, tensor, DType::kUInt8, {kAny, bytes});
  };
  const auto side = [&](const std::optional<Compressor>& own, int64_t each) {
    if (!own) return sparse::Side{};
    return sparse::Side{floats("a compressor's bias", own->bias, {p.ratio, p.halves() * each}),
                        floats("a compressor's gain", own->gain, {each})};
  };

  p.sizes = sizes;
  p.eps = layer.eps;
  p.scale = kLog2E / sqrtf(static_cast<float>(size));
  p.index_scale = 1 / sqrtf(static_cast<float>(kIndexSize * index_heads));
  p.words = arguments.aligned<int32_t>("words", rows.words, DType::kInt32, {kAny});
  p.full = pages("the full pages", layer.full, p.full_bytes());
  p.windowed = pages("the windowed pages", layer.windowed, p.windowed_bytes());
  p.key_gain = floats("key_gain", layer.key_gain, {size});
  p.sinks = arguments.floats("sinks", layer.sinks, {heads});
  p.sides[0] = side(layer.compressor, size);
  p.sides[1] = side(layer.indexer, kIndexSize);
  p.queries = values("queries", rows.queries, heads, size);
  p.keys = arguments.rows<const Bf16>("keys", rows.keys, DType::kBFloat16, {tokens, size});
  p.out = values("out", rows.out, heads, size);
  if (rows.projected) {
    p.projected = arguments.rows<const float>("projected", *rows.projected, DType::kFloat32,
                                              {tokens, sparse_projections(p.shape, p.ratio)});
    p.pooled = floats("pooled", rows.pooled, {tokens / p.ratio + 1, 2, size});
  }
  if (p.is_fine() && sizes.scored > 0) {
    if (!rows.chosen) fail(kSparse, "this plan needs room for what is chosen");
    p.chosen = arguments.dense<int32_t>("chosen", *rows.chosen, {DType::kInt32}, {tokens, top_k});
    if (rows.index_queries)
      p.index_queries = values("index_queries", *rows.index_queries, index_heads, kIndexSize);
  }
  p.factors = arguments.floats("factors", rows.factors, {tokens, heads});
  p.log_totals = arguments.floats("log_totals", rows.log_totals, {tokens, heads});
  std::ranges::copy(layer.frequencies, p.frequencies);
  return p;
}

void sparse_store(const SparseAttention& layer, const SparseSizes& sizes, const SparseRows& rows,
                  const Context& context) {
  const Arguments arguments(kSparse, sizes.device);
  arguments.run(arguments.backend().sparse_store, checked(arguments, layer, sizes, rows),
                sizes.tokens, context);
}

int64_t sparse_workspace_bytes(const SparseSizes& sizes) {
  return std::max(element_bytes(DType::kBFloat16) * scored_tokens(sizes) * sizes.scored,
                  split_score_bytes(sizes));
}

void sparse_attend(const SparseAttention& layer, const SparseSizes& sizes, const SparseRows& rows,
                   const Context& context) {
  const Arguments arguments(kSparse, sizes.device);
  sparse::Problem p = checked(arguments, layer, sizes, rows);
  const Context resolved = arguments.resolve(context, sparse_workspace_bytes(sizes));
  if (p.chosen != nullptr && p.index_queries == nullptr)
    fail(kSparse, "this plan needs index_queries");
  for (int first = 0; p.chosen != nullptr && first < sizes.tokens; first += scored_tokens(sizes)) {
    arguments.backend().sparse_choose(
        {p, first, std::min(scored_tokens(sizes), sizes.tokens - first),
         reinterpret_cast<Bf16*>(resolved.workspace.data())},
        sizes.device, resolved);
  }
  if (split_score_bytes(sizes) > 0) p.scores = reinterpret_cast<float*>(resolved.workspace.data());
  arguments.run(arguments.backend().sparse_attend, p, sizes.tokens, resolved);
}

}  // namespace mxfour
