#include "model/buffers.h"

#include <algorithm>

namespace mxfour::model {
namespace {

int64_t slots_of(const Model& model, int layer, const BatchSizes::Range& range) {
  return int64_t{range.count} *
         (model.weights().layers[layer].router ? model.architecture().top_k : 1);
}

/// The most of size(layer) among them all.
template <class Size>
int64_t most(const Model& model, const Size& size) {
  int64_t found = 0;
  for (int i = 0; i < std::ssize(model.weights().layers); ++i)
    found = std::max<int64_t>(found, size(i));
  return found;
}

/// What the ops of a forward pass need beside their arguments.
int64_t scratch_bytes(const Model& model, const BatchSizes& sizes, int first_layer, int end_layer) {
  int64_t bytes = sparse_workspace_bytes(sizes.sparse);
  const auto need = [&](int64_t own) { bytes = std::max(bytes, own); };
  const std::vector<LayerWeights>& layers = model.weights().layers;
  for (const DenseWeight& matrix : matrices_of(model, first_layer))
    need(dense_workspace_bytes(matrix, sizes.tokens, {}));
  for (const AttentionSizes& attention : sizes.attention)
    need(attention_workspace_bytes(attention));
  for (int i = first_layer; i < end_layer; ++i) {
    for (const BatchSizes::Range& range : sizes.ranges) {
      if (const std::optional<Experts>& experts = layers[i].experts) {
        need(experts_workspace_bytes(adapted(*experts, range.adapter, i), slots_of(model, i, range),
                                     false));
      }
    }
  }
  return bytes;
}

/// The most rows that any of the batch's adapters has in its `a` for a site.
int64_t low_columns(const BatchSizes& sizes, Site site) {
  int64_t columns = 0;
  for (const BatchSizes::Range& range : sizes.ranges) {
    if (range.adapter == nullptr) continue;
    for (const LayerAdapter& layer : range.adapter->layers()) {
      if (const std::optional<DenseLora>& lora = layer.dense[site])
        columns = std::max(columns, lora->a.shape[0]);
    }
  }
  return columns;
}

/// A backward pass that fills these again needs only one range's at a time.
std::vector<Tensor> take_saved(Arena& arena, const Model& model, const BatchSizes& sizes,
                               Keeping& keeping) {
  const std::optional<Experts>& experts = model.weights().layers[keeping.layer].experts;
  const bool is_kept = keeping.keep == Keep::kAll;
  std::vector<Tensor> saved;
  if (!experts || (!is_kept && !keeping.is_backward)) return saved;
  for (const BatchSizes::Range& range : sizes.ranges) {
    const int64_t bytes = experts_saved_bytes(adapted(*experts, range.adapter, keeping.layer),
                                              slots_of(model, keeping.layer, range));
    void* memory = is_kept || saved.empty()
                       ? (is_kept ? keeping.kept : arena).take<std::byte>(bytes)
                       : saved[0].data;
    saved.push_back(Tensor::dense(memory, DType::kUInt8, {bytes}, model.device()));
  }
  return saved;
}

/// Takes rows for every token, from what is kept if the pass keeps that much.
struct Taker {
  Arena& arena;
  const Model& model;
  int64_t tokens;
  Keeping* keeping;

  [[nodiscard]] Arena& kept_from(Keep least) const {
    return keeping != nullptr && keeping->keep >= least ? keeping->kept : arena;
  }

  Tensor operator()(int64_t columns, DType type = DType::kBFloat16) const {
    return take(arena, model, type, tokens, columns);
  }

  Tensor operator()(Keep least, int64_t columns, DType type = DType::kBFloat16) const {
    return take(kept_from(least), model, type, tokens, columns);
  }
};

V4Buffers take_v4(const Taker& rows, const SparseSizes& sizes) {
  using enum Keep;
  const Model& model = rows.model;
  const V4Architecture& v4 = model.architecture().v4.value();
  const SparseShape& shape = v4.attention;
  const bool trains = rows.keeping != nullptr;
  const auto inputs = [&](Site site) { return projections_at(model, 0, site).inputs(); };
  const auto by_ratio = [&](const auto& size) -> int64_t {
    if (trains) return size(v4.ratios[rows.keeping->layer]);
    return most(model, [&](int layer) { return size(v4.ratios[layer]); });
  };
  const int64_t chooses =
      by_ratio([&](int ratio) { return ratio == kFineRatio && sizes.scored > 0; });

  V4Buffers b;
  b.connections = {rows.arena, model, rows.tokens, trains && rows.keeping->is_backward};
  for (Tensor& sums : b.sums)
    sums = rows(kAll, ConnectionBuffers::sum_columns(model), DType::kFloat32);
  b.quantised = rows(v4.qdq_block != 0 ? model.hidden_size() : 0);
  b.low_queries = rows(kAll, inputs(kQuery));
  b.queries = rows(kAll, int64_t{shape.heads} * shape.size);
  b.projected =
      rows(kAll, by_ratio([&](int ratio) { return round_up(sparse_projections(shape, ratio), 4); }),
           DType::kFloat32);
  b.index_queries = rows(chooses * shape.index_heads * kIndexSize);
  b.chosen = rows(kAttention, chooses * shape.top_k, DType::kInt32);
  for (const LayerKind kind : {kFull, kWindowed}) {
    const int64_t bytes = by_ratio([&](int ratio) {
      const auto [full, windowed] = sparse_page_bytes(shape, ratio);
      return kind == kFull ? full : windowed;
    });
    b.pages[kind] = take(rows.kept_from(kAll), model, DType::kUInt8, sizes.pages, bytes);
  }
  b.narrow = rows(kAll, inputs(kOut));
  b.attended = rows(kAll, model.hidden_size());
  for (Tensor& pre : b.pres) pre = rows(shape.is_v41 ? v4.streams : 0, DType::kFloat32);
  b.shared = rows(model.hidden_size());
  if (!trains) return b;
  b.factors = rows(kAll, shape.heads, DType::kFloat32);
  if (const int ratio = v4.ratios[rows.keeping->layer]; ratio != 0) {
    b.pooled = in_groups_of(take(rows.kept_from(kAll), model, DType::kFloat32,
                                 rows.tokens / ratio + 1, 2L * shape.size),
                            shape.size);
  }
  return b;
}

}  // namespace

Tensor take(Arena& arena, const Model& model, DType type, int64_t rows, int64_t columns) {
  return Tensor::dense(arena.take<std::byte>(rows * columns * element_bytes(type)), type,
                       {rows, columns}, model.device());
}

Tensor take_aligned(Arena& arena, const Model& model, int64_t rows, int64_t columns) {
  return columns_of(take(arena, model, DType::kBFloat16, rows, round_up(columns, 8)), columns);
}

Experts adapted(const Experts& experts, const Adapter* adapter, int layer) {
  Experts result = experts;
  if (adapter != nullptr) {
    result.gate_up_lora = adapter->layers()[layer].gate_up;
    result.down_lora = adapter->layers()[layer].down;
  }
  return result;
}

Buffers::Buffers(Arena& arena, const Model& model, const BatchSizes& sizes, Keeping* keeping,
                 int64_t least_scratch) {
  using enum Keep;
  const Architecture& a = model.architecture();
  const std::vector<LayerWeights>& layers = model.weights().layers;
  const int64_t hidden = model.hidden_size();
  const Taker rows{arena, model, sizes.tokens, keeping};
  x = middle = rows(kAll, model.streams() * hidden);
  if (a.v4 && keeping == nullptr) middle = rows(model.streams() * hidden);
  normed = rows(hidden);
  branch = a.v4 ? rows(kInput, hidden) : rows(hidden);  // the gradient of `post` reads it
  turns = rows(turn_columns(a));
  qkv = rows(kAll, layers[0].qkv.weight.shape[0]);
  heads = rows(kAttention, int64_t{a.heads} * a.head_size);

  const int64_t experts = most(model, [&](int i) {
    const std::optional<Linear>& router = layers[i].router;
    return router ? router->weight.shape[0] : 0;
  });
  logits = rows(kAll, experts, a.v4 ? DType::kFloat32 : DType::kBFloat16);
  routing = {rows(kAll, a.top_k, DType::kInt32),
             rows(kAll, a.top_k, a.wide_routing ? DType::kFloat32 : DType::kBFloat16)};
  status = reshaped(take(arena, model, DType::kInt32, 1, 1), {1});
  const std::optional<Mlp>& mlp = layers[0].mlp;
  const int64_t inner =
      mlp ? mlp->down.weight.shape[1] : projections_at(model, 0, kSharedDown).inputs();
  gates = rows(kAll, 2 * inner);
  activation = rows(kAll, inner);

  int64_t adapted_rows = 0;
  int64_t adapted_columns = 0;
  for (const BatchSizes::Range& range : sizes.ranges) {
    if (range.adapter != nullptr) adapted_rows = std::max<int64_t>(adapted_rows, range.count);
  }
  for (const Site site : kAllSites) {
    low[site] = rows(kAll, low_columns(sizes, site), DType::kFloat32);
    if (low[site].size() > 0)
      adapted_columns = std::max(adapted_columns, projections_at(model, 0, site).outputs());
  }
  sums = take(arena, model, DType::kFloat32, adapted_rows, adapted_columns);
  if (a.v4) v4 = take_v4(rows, sizes.sparse);

  if (keeping == nullptr) {
    scratch = arena.take_bytes(scratch_bytes(model, sizes, 0, static_cast<int>(layers.size())));
    return;
  }
  log_totals = rows(kAttention, a.heads, DType::kFloat32);
  saved = take_saved(arena, model, sizes, *keeping);
  scratch =
      arena.take_bytes(std::max({least_scratch, v4.connections.scratch_bytes,
                                 scratch_bytes(model, sizes, keeping->layer, keeping->layer + 1)}));
}

GradientBuffers::GradientBuffers(Arena& arena, const Model& model, int layer,
                                 const BatchSizes& sizes, const AttentionPlans& attention) {
  const Architecture& a = model.architecture();
  const LayerWeights& own = model.weights().layers[layer];
  const int64_t tokens = sizes.tokens;
  const int64_t hidden = model.hidden_size();
  const auto rows = [&](int64_t columns) { return take_aligned(arena, model, tokens, columns); };
  const auto need = [&](int64_t bytes) { scratch_bytes = std::max(scratch_bytes, bytes); };
  const auto product = [&](int64_t height, int64_t depth, int64_t width) {
    const Tensor matrix =
        Tensor::dense(nullptr, DType::kBFloat16, {1, depth, width}, model.device());
    need(dense_backward_workspace_bytes({matrix}, height));
  };

  int64_t most_ranks = 0;
  int64_t most_inputs = 0;
  for (const Site site : kAllSites) {
    const Projections at = projections_at(model, layer, site);
    const int64_t ranks = low_columns(sizes, site) / 2;
    most_ranks = std::max(most_ranks, ranks);
    most_inputs = std::max(most_inputs, at.inputs());
    if (ranks == 0) continue;
    need(dense_workspace_bytes(
        {Tensor::dense(nullptr, DType::kBFloat16, {1, ranks, at.outputs()}, model.device())},
        tokens, {}));
    product(tokens, ranks, at.inputs());
    product(ranks, tokens, at.inputs());
    product(ranks, tokens, at.outputs());
  }
  for (const DenseWeight& matrix : matrices_of(model, layer))
    need(dense_backward_workspace_bytes(matrix, tokens));
  const BatchSizes::Range& longest = sizes.ranges.front();
  if (own.experts) {
    need(experts_workspace_bytes(adapted(*own.experts, longest.adapter, layer),
                                 slots_of(model, layer, longest), true));
  }

  scaled = rows(a.branch_scale == 1 ? 0 : hidden);
  more = rows(most_inputs);
  qkv = rows(own.qkv.weight.shape[0]);
  weights = take(arena, model, DType::kFloat32, tokens, own.router ? a.top_k : 1);
  logits = rows(own.router ? own.router->weight.shape[0] : 0);
  low = rows(most_ranks);
  low_transposed = take_aligned(arena, model, most_ranks, tokens);
  if (!a.v4) {
    need(attention_backward_workspace_bytes(attention.dense));
    return;
  }
  need(sparse_backward_workspace_bytes(sizes.sparse, a.v4->ratios[layer], attention.lengths));
  result = rows(hidden);
  normed = rows(hidden);
  heads = rows(int64_t{a.heads} * a.head_size);
  inner = rows(most_inputs);
  outer = rows(std::max(projections_at(model, layer, kSharedUp).outputs(), 4L * a.head_size));
}

}  // namespace mxfour::model
