#include "model/layer.h"

#include <algorithm>

namespace mxfour::model {

void ask_for_turns(LookUpProblem& problem, const Architecture& architecture,
                   const int32_t* positions, const Tensor& turns) {
  problem.pairs = static_cast<int>(turn_columns(architecture) / 2);
  problem.amplitude = architecture.amplitude;
  problem.positions = positions;
  problem.turns = turns.as<Bf16>();
  std::ranges::copy(architecture.frequencies, problem.frequencies);
}

void Layer::forward(bool follows) const {
  const Buffers& b = buffers;
  norm(b.x, weights.attention_gain, follows);
  tap(index);
  project(kQkv, b.normed, b.qkv);
  attend();
  project(kOut, b.heads, b.branch);
  norm_and_route();
  weights.mlp ? run_mlp(*weights.mlp) : run_experts();
}

void Layer::run_mlp(const Mlp& mlp) const {
  const Buffers& b = buffers;
  multiply(mlp.up, b.normed, b.gates, context);
  run(ActivateBeforeFp8{{sizes.tokens, static_cast<int>(b.activation.shape[1]), 0, rows_in(b.gates),
                         rows_in<Bf16>(b.activation)},
                        INFINITY});
  multiply(mlp.down, b.activation, b.branch, context);
}

void Layer::add_branch(const Tensor& out) const {
  add(&buffers.middle, buffers.branch, architecture.branch_scale, out);
}

void Layer::finish(const Tensor& out) const {
  rms_norm(buffers.x, norm_with(architecture, model.weights().gain), out, context, buffers.branch);
  tap(index + 1);
}

/// Each norm's gradient comes in `branch`, which the forward pass no longer needs.
void Layer::backward(const Backward& back) const {
  const Buffers& b = buffers;
  const Tensor& grad_x = back.gradients.x;
  const Tensor& grad_qkv = back.buffers.qkv;
  const Tensor grad_heads = reshaped(grad_qkv, {sizes.tokens, b.heads.shape[1]});
  recompute(back.keep);

  experts_backward(scaled(back.grad_out, back), b.branch, back);
  norm_backward(b.middle, weights.experts_gain, route_backward(back), back.grad_out, grad_x);

  add_to(grad_heads, project_backward(kOut, b.heads, scaled(grad_x, back), grad_heads, back));
  attend_backward(by_heads(b.qkv), attention(), back.attention.dense, back.attention_words,
                  by_heads(b.heads), by_heads(grad_heads), by_heads(grad_qkv), context);
  if (back.gradients.dense[kQkv]) norm(b.x, weights.attention_gain);
  norm_backward(b.x, weights.attention_gain,
                project_backward(kQkv, b.normed, grad_qkv, b.branch, back), grad_x, grad_x);
}

/// Up to the experts' input.
void Layer::recompute(Keep keep) const {
  const Buffers& b = buffers;
  if (keep == Keep::kAll) {
    if (!weights.experts) norm(b.middle, weights.experts_gain);
    return;
  }
  norm(b.x, weights.attention_gain);
  project(kQkv, b.normed, b.qkv);
  if (keep == Keep::kInput) attend();
  project(kOut, b.heads, b.branch);
  norm_and_route();
}

// The norms and the residual stream

void Layer::norm(const Tensor& x, const Tensor& gain, bool adds) const {
  rms_norm(x, norm_with(architecture, gain), buffers.normed, context,
           adds ? std::optional(buffers.branch) : std::nullopt);
}

void Layer::norm_backward(const Tensor& x, const Tensor& gain, const std::optional<Tensor>& more,
                          const Tensor& residual, const Tensor& grad_x) const {
  NormProblem problem = norm_of(architecture, x, gain, grad_x);
  problem.grad_out = buffers.branch.data;
  problem.more_grad_out = more ? more->data : nullptr;
  problem.residual = residual.data;
  launch(&Backend::norm, problem, x.device, context);
}

/// From the stream's gradient to a branch's.
Tensor Layer::scaled(const Tensor& grad, const Backward& back) const {
  if (architecture.branch_scale == 1) return grad;
  add(nullptr, grad, architecture.branch_scale, back.buffers.scaled);
  return back.buffers.scaled;
}

// The attention

Tensor Layer::by_heads(const Tensor& rows) const {
  return in_groups_of(rows, architecture.head_size);
}

Attention Layer::attention() const {
  const Architecture& a = architecture;
  const Tensor own = pages(kind_of(a, index));
  return {Tensor::dense(own.data, DType::kBFloat16,
                        {own.shape[0], a.kv_heads, 2, int64_t{kPageTokens} * a.head_size},
                        buffers.x.device),
          buffers.turns,
          a.attention_scale,
          weights.sinks,
          weights.query_gain,
          weights.key_gain,
          a.eps,
          buffers.log_totals};
}

void Layer::attend() const {
  const LayerKind kind = kind_of(architecture, index);
  mxfour::attend(by_heads(buffers.qkv), attention(), sizes.attention[kind], attention_words(kind),
                 by_heads(buffers.heads), context);
}

// The router

void Layer::norm_and_route() const {
  const Buffers& b = buffers;
  const std::optional<Linear>& router = weights.router;
  NormProblem norm = norm_of(architecture, b.x, weights.experts_gain, b.normed);
  norm.branch = b.branch.data;
  norm.sum = b.middle.data;
  const bool is_in_place = b.middle.data == b.x.data;
  if (router && is_in_place && try_norm_and_route(norm, *router)) return;
  launch(&Backend::norm, norm, b.x.device, context);
  if (!router) return;
  multiply(*router, b.normed, logits(), context);
  launch(&Backend::route, route_problem(), b.x.device, context);
}

bool Layer::try_norm_and_route(const NormProblem& norm, const Linear& router) const {
  const NormAndRouteProblem problem{norm, router.weight.as<Bf16>(),
                                    router.bias ? router.bias->as<Bf16>() : nullptr,
                                    route_problem()};
  return Arguments("route", model.device())
      .backend()
      .norm_and_route(problem, model.device(), context);
}

}  // namespace mxfour::model
