#include "model/layer.h"

#include <algorithm>

#include "model/views.h"
#include "mxfour/dense.h"
#include "ops/arguments.h"

namespace mxfour::model {
namespace {

Projection projection_of(const Linear& linear, const Tensor& out) {
  Projection projection{{as_one_matrix(linear.weight)}, in_one_group(out)};
  if (linear.bias) projection.bias = reshaped(*linear.bias, {1, linear.bias->shape[0]});
  return projection;
}

/// What the ops of a pass need beside their arguments.
int64_t scratch_bytes(const Model& model, const BatchSizes& sizes) {
  int64_t bytes = 0;
  const auto need = [&](int64_t own) { bytes = std::max(bytes, own); };
  const std::vector<LayerWeights>& layers = model.weights().layers;
  for (const Linear& linear : {layers[0].qkv, layers[0].out})
    need(dense_workspace_bytes({as_one_matrix(linear.weight)}, sizes.tokens, {}));
  for (const AttentionSizes& attention : sizes.attention)
    need(attention_workspace_bytes(attention));
  for (int i = 0; i < std::ssize(layers); ++i) {
    const std::optional<Experts>& experts = layers[i].experts;
    const int64_t top_k = layers[i].router ? model.architecture().top_k : 1;
    for (const BatchSizes::Range& range : sizes.ranges) {
      if (experts)
        need(experts_workspace_bytes(adapted(*experts, range.adapter, i), range.count * top_k,
                                     false));
    }
  }
  return bytes;
}

}  // namespace

Buffers::Buffers(Arena& arena, const Model& model, const BatchSizes& sizes) {
  const Architecture& architecture = model.architecture();
  const auto take = [&](DType type, int64_t rows, int64_t columns) {
    return Tensor::dense(arena.take<std::byte>(rows * columns * element_bytes(type)), type,
                         {rows, columns}, model.device());
  };
  const auto rows = [&](int64_t columns) { return take(DType::kBFloat16, sizes.tokens, columns); };
  const int64_t size = architecture.head_size;
  x = rows(model.hidden_size());
  normed = rows(model.hidden_size());
  branch = rows(model.hidden_size());
  turns = rows(size);
  qkv = rows((architecture.heads + 2 * architecture.kv_heads) * size);
  heads = rows(architecture.heads * size);

  int64_t experts = 0;
  for (const LayerWeights& layer : model.weights().layers)
    experts = std::max(experts, layer.router ? layer.router->weight.shape[0] : 0);
  logits = rows(experts);
  const DType share = architecture.wide_routing ? DType::kFloat32 : DType::kBFloat16;
  routing = {take(DType::kInt32, sizes.tokens, architecture.top_k),
             take(share, sizes.tokens, architecture.top_k)};
  status = reshaped(take(DType::kInt32, 1, 1), {1});

  int64_t adapted_rows = 0;
  for (const BatchSizes::Range& range : sizes.ranges)
    adapted_rows = std::max<int64_t>(adapted_rows, range.adapter == nullptr ? 0 : range.count);
  sums = take(DType::kFloat32, adapted_rows, std::max(qkv.shape[1], model.hidden_size()));
  low = take(DType::kFloat32, adapted_rows, int64_t{2} * 3 * Lora::kMaxRank);

  const int64_t bytes = scratch_bytes(model, sizes);
  if (auto* memory = arena.take<std::byte>(bytes)) scratch = {memory, static_cast<size_t>(bytes)};
}

void add_and_norm(const Architecture& architecture, const Buffers& buffers, const Tensor& gain,
                  bool adds, const Tensor& out, const Context& context) {
  rms_norm(buffers.x,
           {gain, architecture.eps, architecture.norms_round_first, architecture.branch_scale}, out,
           context, adds ? std::optional(buffers.branch) : std::nullopt);
}

void project(const Linear& linear, const Tensor& x, const Tensor& out, const Context& context) {
  const Projection projection = projection_of(linear, out);
  dense_forward({&projection, 1}, in_one_group(x), {}, context);
}

Experts adapted(const Experts& experts, const Adapter* adapter, int layer) {
  Experts result = experts;
  if (adapter != nullptr) {
    result.gate_up_lora = adapter->layers()[layer].gate_up;
    result.down_lora = adapter->layers()[layer].down;
  }
  return result;
}

Layer::Layer(const Model& model, int index, const BatchSizes& sizes, const Pass& pass,
             const Buffers& buffers, const Context& context)
    : architecture_(&model.architecture()),
      weights_(&model.weights().layers[index]),
      index_(index),
      sizes_(&sizes),
      pass_(&pass),
      buffers_(&buffers),
      context_(&context) {}

void Layer::forward() const {
  const Buffers& b = *buffers_;
  add_and_norm(*architecture_, b, weights_->attention_gain, index_ > 0, b.normed, *context_);
  project(weights_->qkv, &LayerAdapter::qkv, b.normed, b.qkv);
  attend();
  project(weights_->out, &LayerAdapter::out, b.heads, b.branch);
  run_experts(norm_and_route());
}

void Layer::attend() const {
  const std::vector<bool>& windowed = architecture_->windowed;
  const LayerKind kind = windowed[index_] ? kWindowed : kFull;
  const AttentionSizes& sizes = sizes_->attention[kind];
  const auto [heads, kv_heads, size, window] = sizes.shape;
  const int64_t place = std::count(windowed.begin(), windowed.begin() + index_, windowed[index_]);
  const Tensor pages = rows_of(pass_->cache[kind], place, 1);
  const Tensor cache =
      Tensor::dense(pages.data, DType::kBFloat16,
                    {pages.shape[1], kv_heads, 2, int64_t{kPageTokens} * size}, sizes.device);
  const int first = sizes_->attention_words[kind];
  mxfour::attend(reshaped(buffers_->qkv, {sizes.tokens, heads + 2 * kv_heads, size}),
                 {cache, buffers_->turns, architecture_->attention_scale, weights_->sinks,
                  weights_->query_gain, weights_->key_gain, architecture_->eps},
                 sizes, rows_of(pass_->words, first, sizes_->words - first),
                 reshaped(buffers_->heads, {sizes.tokens, heads, size}), *context_);
}

Routing Layer::norm_and_route() const {
  const int tokens = sizes_->tokens;
  const std::optional<Linear>& router = weights_->router;
  if (router && try_norm_and_route(*router)) return buffers_->routing;
  add_and_norm(*architecture_, *buffers_, weights_->experts_gain, true, buffers_->normed,
               *context_);
  if (!router) {
    const auto column = [&](TokenWords array, DType type) {
      return Tensor::dense(pass_->words.as<int32_t>() + first_word(array, tokens), type,
                           {tokens, 1}, pass_->words.device);
    };
    return {column(kZeros, DType::kInt32), column(kOnes, DType::kFloat32)};
  }
  const Tensor logits = reshaped(buffers_->logits, {tokens, router->weight.shape[0]});
  const Routing& routing = buffers_->routing;
  model::project(*router, buffers_->normed, logits, *context_);
  mxfour::route(logits, {architecture_->scoring}, routing.ids, routing.weights, *context_);
  return routing;
}

bool Layer::try_norm_and_route(const Linear& router) const {
  const Architecture& a = *architecture_;
  const Buffers& b = *buffers_;
  const NormAndRouteProblem problem{
      .norm = {sizes_->tokens,
               static_cast<int>(b.x.shape[1]),
               false,
               a.eps,
               a.branch_scale,
               {weights_->experts_gain.data, true, a.norms_round_first},
               b.x.data,
               b.branch.data,
               nullptr,
               b.normed.data},
      .weight = router.weight.as<Bf16>(),
      .bias = router.bias ? router.bias->as<Bf16>() : nullptr,
      .route = {sizes_->tokens, static_cast<int>(router.weight.shape[0]), a.top_k, false,
                a.wide_routing, a.scoring, true, 1, nullptr, nullptr, b.routing.ids.as<int32_t>(),
                b.routing.weights.data, nullptr}};
  return Arguments("route", b.x.device).backend().norm_and_route(problem, b.x.device, *context_);
}

void Layer::run_experts(const Routing& all) const {
  for (const Range& range : sizes_->ranges) {
    const auto own = [&](const Tensor& tensor) {
      return rows_of(tensor, range.first, range.count);
    };
    const Routing routing{own(all.ids), own(all.weights)};
    if (const std::optional<Experts>& experts = weights_->experts) {
      experts_forward(adapted(*experts, range.adapter, index_), own(buffers_->normed), routing,
                      own(buffers_->branch), buffers_->status, std::nullopt, *context_);
    } else {
      pass_->outside(index_, range.adapter, own(buffers_->normed), routing, own(buffers_->branch));
    }
  }
}

void Layer::project(const Linear& linear, std::optional<DenseLora> LayerAdapter::*site,
                    const Tensor& x, const Tensor& out) const {
  for (const Range& range : sizes_->ranges) {
    const auto own = [&](const Tensor& tensor) {
      return rows_of(tensor, range.first, range.count);
    };
    const std::optional<DenseLora> lora =
        range.adapter == nullptr ? std::nullopt : range.adapter->layers()[index_].*site;
    if (lora) {
      project_adapted(linear, *lora, own(x), own(out));
    } else {
      model::project(linear, own(x), own(out), *context_);
    }
  }
}

/// A's rows ride along with the weight's, so the adapter costs one more launch.
void Layer::project_adapted(const Linear& linear, const DenseLora& lora, const Tensor& x,
                            const Tensor& out) const {
  const int64_t tokens = x.shape[0];
  const Tensor sums = reshaped(buffers_->sums, {tokens, out.shape[1]});
  const Tensor low = reshaped(buffers_->low, {tokens, lora.a.shape[0]});
  const Projection projections[] = {projection_of(linear, sums), projection_of({lora.a}, low)};
  dense_forward(projections, in_one_group(x), {.second_rides = true}, *context_);

  const auto rank = static_cast<int>(lora.b.shape[0]);
  const auto parts = static_cast<int>(lora.a.shape[0] / rank / 2);
  const auto columns = static_cast<int>(out.shape[1]);
  const int queries = parts == 1 ? columns : architecture_->heads * architecture_->head_size;
  const Arguments arguments("adapter", x.device);
  arguments.run(arguments.backend().expand,
                {static_cast<int>(tokens),
                 columns,
                 rank,
                 parts,
                 {queries, (queries + columns) / 2},
                 sums.as<float>(),
                 low.as<float>(),
                 lora.b.as<float>(),
                 out.as<Bf16>()},
                tokens, *context_);
}

}  // namespace mxfour::model
