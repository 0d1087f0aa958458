#include "model/buffers.h"

#include <algorithm>

#include "mxfour/dense.h"
#include "ops/views.h"

namespace mxfour::model {
namespace {

Tensor take(Arena& arena, const Model& model, DType type, int64_t rows, int64_t columns) {
  return Tensor::dense(arena.take<std::byte>(rows * columns * element_bytes(type)), type,
                       {rows, columns}, model.device());
}

int64_t slots_of(const Model& model, int layer, const BatchSizes::Range& range) {
  return int64_t{range.count} *
         (model.weights().layers[layer].router ? model.architecture().top_k : 1);
}

/// What the ops of a forward pass need beside their arguments.
int64_t scratch_bytes(const Model& model, const BatchSizes& sizes, int first_layer, int end_layer) {
  int64_t bytes = 0;
  const auto need = [&](int64_t own) { bytes = std::max(bytes, own); };
  const std::vector<LayerWeights>& layers = model.weights().layers;
  for (const Linear& linear : {layers[0].qkv, layers[0].out})
    need(dense_workspace_bytes({as_one_matrix(linear.weight)}, sizes.tokens, {}));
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
  int64_t most = 0;
  for (const BatchSizes::Range& range : sizes.ranges) {
    if (range.adapter == nullptr) continue;
    for (const LayerAdapter& layer : range.adapter->layers()) {
      if (const std::optional<DenseLora>& lora = lora_at(layer, site))
        most = std::max(most, lora->a.shape[0]);
    }
  }
  return most;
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

}  // namespace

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
  const Architecture& architecture = model.architecture();
  const std::vector<LayerWeights>& layers = model.weights().layers;
  const int64_t hidden = model.hidden_size();
  const int64_t size = architecture.head_size;
  const auto rows = [&](int64_t columns, DType type = DType::kBFloat16) {
    return take(arena, model, type, sizes.tokens, columns);
  };
  const auto kept_from = [&](Keep least, int64_t columns, DType type = DType::kBFloat16) {
    const bool is_kept = keeping != nullptr && keeping->keep >= least;
    return take(is_kept ? keeping->kept : arena, model, type, sizes.tokens, columns);
  };
  x = middle = kept_from(Keep::kAll, hidden);
  normed = rows(hidden);
  branch = rows(hidden);
  turns = rows(size);
  qkv = kept_from(Keep::kAll, (architecture.heads + 2 * architecture.kv_heads) * size);
  heads = kept_from(Keep::kAttention, architecture.heads * size);

  int64_t experts = 0;
  for (const LayerWeights& layer : layers)
    experts = std::max(experts, layer.router ? layer.router->weight.shape[0] : 0);
  logits = kept_from(Keep::kAll, experts);
  routing = {kept_from(Keep::kAll, architecture.top_k, DType::kInt32),
             kept_from(Keep::kAll, architecture.top_k,
                       architecture.wide_routing ? DType::kFloat32 : DType::kBFloat16)};
  status = reshaped(take(arena, model, DType::kInt32, 1, 1), {1});

  for (const Site site : {kQkv, kOut})
    low.at(site) = kept_from(Keep::kAll, low_columns(sizes, site), DType::kFloat32);
  int64_t adapted_rows = 0;
  for (const BatchSizes::Range& range : sizes.ranges) {
    if (range.adapter != nullptr && low[kQkv].size() + low[kOut].size() > 0)
      adapted_rows = std::max<int64_t>(adapted_rows, range.count);
  }
  sums = take(arena, model, DType::kFloat32, adapted_rows, std::max(qkv.shape[1], hidden));

  if (keeping == nullptr) {
    scratch = arena.take_bytes(scratch_bytes(model, sizes, 0, static_cast<int>(layers.size())));
    return;
  }
  log_totals = kept_from(Keep::kAttention, architecture.heads, DType::kFloat32);
  saved = take_saved(arena, model, sizes, *keeping);
  scratch = arena.take_bytes(
      std::max(least_scratch, scratch_bytes(model, sizes, keeping->layer, keeping->layer + 1)));
}

GradientBuffers::GradientBuffers(Arena& arena, const Model& model, int layer,
                                 const BatchSizes& sizes, const AttentionBackwardSizes& attention) {
  const Architecture& architecture = model.architecture();
  const LayerWeights& own = model.weights().layers[layer];
  const int64_t tokens = sizes.tokens;
  const int64_t hidden = model.hidden_size();
  const int64_t ranks = std::max(low_columns(sizes, kQkv), low_columns(sizes, kOut)) / 2;
  const auto aligned = [&](int64_t rows, int64_t columns) {
    return columns_of(take(arena, model, DType::kBFloat16, rows, round_up(columns, 8)), columns);
  };
  scaled = aligned(architecture.branch_scale == 1 ? 0 : tokens, hidden);
  more = aligned(tokens, std::max(hidden, own.out.weight.shape[1]));
  wide = aligned(tokens, own.qkv.weight.shape[0]);
  weights = take(arena, model, DType::kFloat32, tokens, own.router ? architecture.top_k : 1);
  logits = aligned(tokens, own.router ? own.router->weight.shape[0] : 0);
  low = aligned(tokens, ranks);
  low_transposed = aligned(ranks, tokens);

  const auto need = [&](int64_t bytes) { scratch_bytes = std::max(scratch_bytes, bytes); };
  const auto product = [&](int64_t rows, int64_t depth, int64_t columns) {
    if (rows == 0 || depth == 0) return;
    const Tensor matrix =
        Tensor::dense(nullptr, DType::kBFloat16, {1, depth, columns}, model.device());
    need(dense_backward_workspace_bytes({matrix}, rows));
  };
  for (const Linear& linear : {own.qkv, own.out}) {
    const int64_t outputs = linear.weight.shape[0];
    const int64_t inputs = linear.weight.shape[1];
    product(tokens, outputs, inputs);
    product(tokens, ranks, inputs);
    product(ranks, tokens, inputs);
    product(ranks, tokens, outputs);
  }
  product(tokens, logits.shape[1], hidden);
  need(attention_backward_workspace_bytes(attention));
  const BatchSizes::Range& longest = sizes.ranges.front();
  if (own.experts) {
    need(experts_workspace_bytes(adapted(*own.experts, longest.adapter, layer),
                                 slots_of(model, layer, longest), true));
  }
}

}  // namespace mxfour::model
