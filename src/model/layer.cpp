#include "model/layer.h"

#include <algorithm>

#include "mxfour/dense.h"
#include "ops/arguments.h"
#include "ops/views.h"

namespace mxfour::model {
namespace {

Projection projection_of(const Linear& linear, const Tensor& out) {
  Projection projection{{as_one_matrix(linear.weight)}, in_one_group(out)};
  if (linear.bias) projection.bias = reshaped(*linear.bias, {1, linear.bias->shape[0]});
  return projection;
}

/// out = x W^T + bias.
void multiply(const Linear& linear, const Tensor& x, const Tensor& out, const Context& context,
              DenseOptions options = {}) {
  const Projection projection = projection_of(linear, out);
  dense_forward({&projection, 1}, in_one_group(x), options, context);
}

/// Runs one of the backend's kernels that no op stands for. The context has been resolved.
template <class Problem>
void launch(Launcher<Problem> Backend::*kernel, const Problem& problem, Device device,
            const Context& context) {
  (Arguments("model", device).backend().*kernel)(problem, device, context);
}

/// To BF16, from as many of the first columns as `out` has rows.
void transpose(const Tensor& rows, const Tensor& out, const Context& context) {
  const auto grid = [](const Tensor& tensor) {
    return Grid3{tensor.as<char>(), tensor.strides[0] * element_bytes(tensor.dtype), 0};
  };
  launch(&Backend::transpose,
         {rows.dtype == DType::kFloat32 ? DenseFormat::kF32 : DenseFormat::kBf16,
          1,
          {grid(rows), static_cast<int>(rows.shape[0]), {}, nullptr},
          0,
          static_cast<int>(out.shape[0]),
          grid(out),
          false},
         rows.device, context);
}

}  // namespace

void ask_for_turns(LookUpProblem& problem, const Architecture& architecture, const Tensor& words,
                   const Tensor& turns) {
  problem.pairs = architecture.head_size / 2;
  problem.amplitude = architecture.amplitude;
  problem.positions = words.as<int32_t>() + first_word(kPositions, problem.rows);
  problem.turns = turns.as<Bf16>();
  std::ranges::copy(architecture.frequencies, problem.frequencies);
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

void Layer::forward(bool follows) const {
  const Buffers& b = *buffers_;
  norm(b.x, weights_->attention_gain, follows);
  project(kQkv, b.normed, b.qkv);
  attend();
  project(kOut, b.heads, b.branch);
  norm_and_route();
  run_experts();
}

void Layer::add_branch(const Tensor& out) const {
  add(&buffers_->middle, buffers_->branch, architecture_->branch_scale, out);
}

/// Each norm's gradient comes in `branch`, which the forward pass no longer needs.
void Layer::backward(const Backward& back) const {
  const Buffers& b = *buffers_;
  const Tensor& grad_x = back.gradients.x;
  const Tensor& grad_qkv = back.buffers.wide;
  const Tensor grad_heads = reshaped(grad_qkv, {sizes_->tokens, b.heads.shape[1]});
  recompute(back.keep);

  experts_backward(scaled(back.grad_out, back), back);
  norm_backward(b.middle, weights_->experts_gain, route_backward(back), back.grad_out, grad_x);

  if (const auto more = project_backward(kOut, b.heads, scaled(grad_x, back), grad_heads, back))
    add(&grad_heads, *more, 1, grad_heads);
  attend_backward(by_heads(b.qkv), attention(), back.attention, back.attention_words,
                  by_heads(b.heads), by_heads(grad_heads), by_heads(grad_qkv), *context_);
  if (back.gradients.qkv) norm(b.x, weights_->attention_gain);
  norm_backward(b.x, weights_->attention_gain,
                project_backward(kQkv, b.normed, grad_qkv, b.branch, back), grad_x, grad_x);
}

/// Up to the experts' input.
void Layer::recompute(Keep keep) const {
  const Buffers& b = *buffers_;
  if (keep == Keep::kAll) {
    if (!weights_->experts) norm(b.middle, weights_->experts_gain);
    return;
  }
  norm(b.x, weights_->attention_gain);
  project(kQkv, b.normed, b.qkv);
  if (keep == Keep::kInput) attend();
  project(kOut, b.heads, b.branch);
  norm_and_route();
}

// The norms and the residual stream

NormProblem Layer::norm_of(const Tensor& x, const Tensor& gain, const Tensor& out) const {
  NormProblem problem{};
  problem.rows = sizes_->tokens;
  problem.columns = static_cast<int>(x.shape[1]);
  problem.eps = architecture_->eps;
  problem.branch_scale = architecture_->branch_scale;
  problem.gain = {gain.data, true, architecture_->norms_round_first};
  problem.x = x.data;
  problem.out = out.data;
  return problem;
}

void Layer::norm(const Tensor& x, const Tensor& gain, bool adds) const {
  rms_norm(x, norm_with(*architecture_, gain), buffers_->normed, *context_,
           adds ? std::optional(buffers_->branch) : std::nullopt);
}

void Layer::norm_backward(const Tensor& x, const Tensor& gain, const std::optional<Tensor>& more,
                          const Tensor& residual, const Tensor& grad_x) const {
  NormProblem problem = norm_of(x, gain, grad_x);
  problem.grad_out = buffers_->branch.data;
  problem.more_grad_out = more ? more->data : nullptr;
  problem.residual = residual.data;
  launch(&Backend::norm, problem, x.device, *context_);
}

void Layer::add(const Tensor* x, const Tensor& branch, float scale, const Tensor& out) const {
  launch(&Backend::add,
         {out.size(), scale, x == nullptr ? nullptr : x->as<Bf16>(), branch.as<Bf16>(),
          out.as<Bf16>()},
         out.device, *context_);
}

/// From the stream's gradient to a branch's.
Tensor Layer::scaled(const Tensor& grad, const Backward& back) const {
  if (architecture_->branch_scale == 1) return grad;
  add(nullptr, grad, architecture_->branch_scale, back.buffers.scaled);
  return back.buffers.scaled;
}

// The projections

const Linear& Layer::linear_at(Site site) const {
  return site == kQkv ? weights_->qkv : weights_->out;
}

std::optional<DenseLora> Layer::lora_of(const Range& range, Site site) const {
  return range.adapter == nullptr ? std::nullopt : lora_at(range.adapter->layers()[index_], site);
}

void Layer::project(Site site, const Tensor& x, const Tensor& out) const {
  for (const Range& range : sizes_->ranges) {
    const auto own = [&](const Tensor& tensor) {
      return rows_of(tensor, range.first, range.count);
    };
    if (const std::optional<DenseLora> lora = lora_of(range, site)) {
      const Tensor low = reshaped(own(buffers_->low.at(site)), {range.count, lora->a.shape[0]});
      project_adapted(linear_at(site), *lora, own(x), low, own(out));
    } else {
      multiply(linear_at(site), own(x), own(out), *context_);
    }
  }
}

/// A's rows ride along with the weight's, so the adapter costs one more launch.
void Layer::project_adapted(const Linear& linear, const DenseLora& lora, const Tensor& x,
                            const Tensor& low, const Tensor& out) const {
  const int64_t tokens = x.shape[0];
  const Tensor sums = reshaped(buffers_->sums, {tokens, out.shape[1]});
  const Projection projections[] = {projection_of(linear, sums), projection_of({lora.a}, low)};
  dense_forward(projections, in_one_group(x), {.second_rides = true}, *context_);

  const auto rank = static_cast<int>(lora.b.shape[0]);
  const auto parts = static_cast<int>(lora.a.shape[0] / rank / 2);
  const auto columns = static_cast<int>(out.shape[1]);
  const int queries = parts == 1 ? columns : architecture_->heads * architecture_->head_size;
  launch(&Backend::expand,
         {static_cast<int>(tokens),
          columns,
          rank,
          parts,
          {queries, (queries + columns) / 2},
          sums.as<float>(),
          low.as<float>(),
          lora.b.as<float>(),
          out.as<Bf16>()},
         x.device, *context_);
}

/// out = grad . matrix
void Layer::multiply_back(const Tensor& grad, const Tensor& matrix, const Tensor& out) const {
  dense_backward({as_one_matrix(matrix)}, in_one_group(grad), in_one_group(out), false, *context_);
}

/// Returns an adapter's part of the input's gradient. Its factors count as their nearest BF16.
std::optional<Tensor> Layer::project_backward(Site site, const Tensor& x, const Tensor& grad,
                                              const Tensor& grad_x, const Backward& back) const {
  multiply_back(grad, linear_at(site).weight, grad_x);
  const std::optional<DenseLora> lora = lora_of(sizes_->ranges.front(), site);
  if (!lora) return std::nullopt;
  if (!lora->spread_b) fail("model", "an adapter's backward pass needs its spread_b");
  const int64_t ranks = lora->spread_b->shape[0];
  const Tensor grad_low = columns_of(back.buffers.low, ranks);
  const Tensor more = reshaped(back.buffers.more, {x.shape[0], x.shape[1]});
  multiply({*lora->spread_b}, grad, grad_low, *context_, {.invariant = false});
  multiply_back(grad_low, rows_of(lora->a, 0, ranks), more);

  if (const auto& wanted = site == kQkv ? back.gradients.qkv : back.gradients.out) {
    const Tensor transposed = rows_of(back.buffers.low_transposed, 0, ranks);
    transpose(buffers_->low.at(site), transposed, *context_);
    multiply_back(transposed, grad, wanted->b);
    transpose(grad_low, transposed, *context_);
    multiply_back(transposed, x, wanted->a);
  }
  return more;
}

// The attention

Tensor Layer::by_heads(const Tensor& rows) const {
  const int64_t size = architecture_->head_size;
  return reshaped(rows, {rows.shape[0], rows.shape[1] / size, size});
}

Attention Layer::attention() const {
  const Architecture& a = *architecture_;
  const int64_t place =
      std::count(a.windowed.begin(), a.windowed.begin() + index_, a.windowed[index_]);
  const Tensor pages = rows_of(pass_->cache[kind_of(a, index_)], place, 1);
  return {Tensor::dense(pages.data, DType::kBFloat16,
                        {pages.shape[1], a.kv_heads, 2, int64_t{kPageTokens} * a.head_size},
                        buffers_->x.device),
          buffers_->turns,
          a.attention_scale,
          weights_->sinks,
          weights_->query_gain,
          weights_->key_gain,
          a.eps,
          buffers_->log_totals};
}

void Layer::attend() const {
  const LayerKind kind = kind_of(*architecture_, index_);
  const int first = sizes_->attention_words[kind];
  mxfour::attend(by_heads(buffers_->qkv), attention(), sizes_->attention[kind],
                 rows_of(pass_->words, first, sizes_->words - first), by_heads(buffers_->heads),
                 *context_);
}

// The router

void Layer::norm_and_route() const {
  const Buffers& b = *buffers_;
  const std::optional<Linear>& router = weights_->router;
  NormProblem norm = norm_of(b.x, weights_->experts_gain, b.normed);
  norm.branch = b.branch.data;
  norm.sum = b.middle.data;
  const bool is_in_place = b.middle.data == b.x.data;
  if (router && is_in_place && try_norm_and_route(norm, *router)) return;
  launch(&Backend::norm, norm, b.x.device, *context_);
  if (!router) return;
  const Tensor logits = reshaped(b.logits, {sizes_->tokens, router->weight.shape[0]});
  multiply(*router, b.normed, logits, *context_);
  route(logits, {architecture_->scoring}, b.routing.ids, b.routing.weights, *context_);
}

bool Layer::try_norm_and_route(const NormProblem& norm, const Linear& router) const {
  const Architecture& a = *architecture_;
  const Buffers& b = *buffers_;
  const NormAndRouteProblem problem{
      .norm = norm,
      .weight = router.weight.as<Bf16>(),
      .bias = router.bias ? router.bias->as<Bf16>() : nullptr,
      .route = {sizes_->tokens, static_cast<int>(router.weight.shape[0]), a.top_k, false,
                a.wide_routing, a.scoring, true, 1, nullptr, nullptr, b.routing.ids.as<int32_t>(),
                b.routing.weights.data, nullptr, 0}};
  return Arguments("route", b.x.device).backend().norm_and_route(problem, b.x.device, *context_);
}

/// Without a router, every token goes to expert 0 with a weight of 1.
Routing Layer::routing(int first, int count) const {
  const auto column = [&](TokenWords array, DType type) {
    return Tensor::dense(pass_->words.as<int32_t>() + first_word(array, sizes_->tokens), type,
                         {count, 1}, pass_->words.device);
  };
  if (!weights_->router) return {column(kZeros, DType::kInt32), column(kOnes, DType::kFloat32)};
  const auto& [ids, weights] = buffers_->routing;
  return {rows_of(ids, first, count), rows_of(weights, first, count)};
}

/// Returns the router's part of its input's gradient.
std::optional<Tensor> Layer::route_backward(const Backward& back) const {
  const std::optional<Linear>& router = weights_->router;
  if (!router) return std::nullopt;
  const Buffers& b = *buffers_;
  const Tensor more = reshaped(back.buffers.more, {sizes_->tokens, b.x.shape[1]});
  mxfour::route_backward(reshaped(b.logits, {sizes_->tokens, router->weight.shape[0]}),
                         {architecture_->scoring}, b.routing.ids, back.buffers.weights,
                         back.buffers.logits, *context_);
  multiply_back(back.buffers.logits, router->weight, more);
  return more;
}

// The experts

/// Outside, neighbours with one adapter make one call, since all ranks must make equally many.
void Layer::run_experts() const {
  const Buffers& b = *buffers_;
  const std::vector<Range>& ranges = sizes_->ranges;
  const std::optional<Experts>& experts = weights_->experts;
  for (size_t i = 0; i < ranges.size(); ++i) {
    Range range = ranges[i];
    while (!experts && i + 1 < ranges.size() && ranges[i + 1].adapter == range.adapter)
      range.count += ranges[++i].count;
    const Tensor x = rows_of(b.normed, range.first, range.count);
    const Tensor out = rows_of(b.branch, range.first, range.count);
    const Routing own = routing(range.first, range.count);
    if (experts) {
      experts_forward(adapted(*experts, range.adapter, index_), x, own, out, b.status,
                      b.saved.empty() ? std::nullopt : std::optional(b.saved[i]), *context_);
    } else {
      pass_->outside(index_, range.adapter, x, own, out);
    }
  }
}

void Layer::experts_backward(const Tensor& grad, const Backward& back) const {
  const Buffers& b = *buffers_;
  const Tensor& grad_weights = back.buffers.weights;
  if (!weights_->experts)
    return back.outside(b.normed, routing(0, sizes_->tokens), grad, b.branch, grad_weights);
  for (size_t i = 0; i < sizes_->ranges.size(); ++i) {
    const Range& range = sizes_->ranges[i];
    const auto own = [&](const Tensor& tensor) {
      return rows_of(tensor, range.first, range.count);
    };
    const Experts experts = adapted(*weights_->experts, range.adapter, index_);
    const Routing slots = routing(range.first, range.count);
    if (back.keep != Keep::kAll)
      experts_save(experts, own(b.normed), slots, b.status, b.saved[i], *context_);
    mxfour::experts_backward(
        experts, own(grad), slots, b.saved[i],
        {own(b.branch), weights_->router ? std::optional(own(grad_weights)) : std::nullopt,
         back.gradients.gate_up, back.gradients.down, i > 0},
        *context_);
  }
}

}  // namespace mxfour::model
