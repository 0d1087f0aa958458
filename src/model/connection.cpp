#include "model/connection.h"

#include "model/steps.h"

namespace mxfour::model {
namespace {

int64_t mixes_of(const Model& model) { return int64_t{model.streams()} * (model.streams() + 2); }

int64_t slices_of(const Model& model) {
  return mhc_slices(model.device(), model.streams() * model.hidden_size());
}

}  // namespace

ConnectionBuffers::ConnectionBuffers(Arena& arena, const Model& model, int64_t tokens,
                                     bool is_backward) {
  const int64_t n = model.streams();
  const int64_t mixes = mixes_of(model);
  const auto rows = [&](int64_t columns, DType type = DType::kFloat32) {
    return take(arena, model, type, tokens, columns);
  };
  const auto take_gates = [&] {
    return Gates{rows(mixes + 1), rows(n), rows(n), in_groups_of(rows(n * n), n)};
  };
  gates = take_gates();
  if (!is_backward) return;
  sum = rows(model.hidden_size(), DType::kBFloat16);
  grads = take_gates();
  grad_sum = rows(model.hidden_size(), DType::kBFloat16);
  passed = rows(n * model.hidden_size(), DType::kBFloat16);
  terms = rows(mixes + 3);
  transposed = take_aligned(arena, model, mixes, tokens);
  scratch_bytes = dense_backward_workspace_bytes({as_one_matrix(passed)}, mixes);
}

int64_t ConnectionBuffers::sum_columns(const Model& model) {
  return slices_of(model) * (mixes_of(model) + 1);
}

Connector::Connector(const Model& model, const Connection& weights, const Tensor& gain,
                     const Tensor& streams, const Tensor& sums, const ConnectionBuffers& buffers,
                     const Context& context)
    : model_(&model),
      weights_(&weights),
      gain_(gain),
      streams_(in_groups_of(streams, model.hidden_size())),
      sums_(reshaped(sums, {streams.shape[0], slices_of(model), weights.base.size() + 1})),
      buffers_(&buffers),
      context_(&context) {}

void Connector::project() const { mhc_project(streams_, projection(), *context_); }

void Connector::follow(const Connector& before, const Tensor& result) const {
  mhc_blend(before.blend(result), streams_, projection(), *context_);
}

void Connector::open(const Opening& opening) const {
  const auto& [normed, quantised, sum, own_pre, given_pre] = opening;
  MhcGates gates = gates_in(buffers_->gates);
  gates.pre = own_pre.value_or(gates.pre);
  mhc_mix(streams_, sums_, site(), gates,
          {sum.value_or(buffers_->sum.rank == 0 ? normed : buffers_->sum), given_pre, gain_, normed,
           quantised, model_->architecture().v4.value().qdq_block},
          *context_);
}

void Connector::close(const Tensor& result, const Tensor& out) const {
  mhc_blend(blend(result), by_streams(out), {}, *context_);
}

void Connector::close_backward(const Tensor& result, const Tensor& grad_out,
                               const Tensor& grad_result) const {
  const ConnectionBuffers& b = *buffers_;
  mhc_blend_backward(blend(result), by_streams(grad_out),
                     {by_streams(b.passed), b.grads.comb, grad_result, b.grads.post}, *context_);
}

void Connector::open_backward(const Tensor& grad_normed, const std::optional<Tensor>& more,
                              const Tensor& grad_streams,
                              const std::optional<ConnectionGradients>& wanted) const {
  const ConnectionBuffers& b = *buffers_;
  const Device device = model_->device();
  NormProblem norm = norm_of(model_->architecture(), b.sum, gain_, b.grad_sum);
  norm.grad_out = grad_normed.data;
  norm.more_grad_out = more ? more->data : nullptr;
  launch(&Backend::norm, norm, device, *context_);
  mhc_blend_backward({streams_, in_groups_of(b.gates.pre, 1), {}, {}}, by_streams(b.grad_sum),
                     {{}, in_groups_of(b.grads.pre, 1), {}, {}}, *context_);

  const Tensor grad_mixes = narrowed(b.grads.mixes, 1);
  mhc_mix_backward(streams_, site(), gates_in(b.grads), grad_mixes,
                   wanted ? wanted->terms : narrowed(b.terms, weights_->scale.size()), *context_);
  mhc_input_gradient(
      streams_, weights_->fn, grad_mixes,
      {b.gates.pre, b.grad_sum, is_last() ? std::nullopt : std::optional(by_streams(b.passed))},
      by_streams(grad_streams), *context_);
  if (!wanted) return;
  const Tensor transposed = rows_of(b.transposed, 0, weights_->base.size());
  launch(&Backend::transpose, transposing(grad_mixes, transposed), device, *context_);
  multiply_back(transposed, {reshaped(streams_, {streams_.shape[0], weights_->fn.shape[1]})},
                wanted->fn, *context_);
}

Tensor Connector::by_streams(const Tensor& rows) const {
  return in_groups_of(rows, model_->hidden_size());
}

/// To a column for each mix, and so many `more`.
Tensor Connector::narrowed(const Tensor& rows, int64_t more) const {
  return reshaped(rows, {rows.shape[0], weights_->base.size() + more});
}

MhcProjection Connector::projection() const { return {weights_->fn, sums_}; }

MhcSite Connector::site() const {
  const Architecture& a = model_->architecture();
  return {weights_->scale,         weights_->base, narrowed(buffers_->gates.mixes, 1),
          a.v4.value().iterations, a.eps,          a.v4.value().gate_eps};
}

MhcGates Connector::gates_in(const ConnectionBuffers::Gates& gates) const {
  return is_last() ? MhcGates{gates.pre} : MhcGates{gates.pre, gates.post, gates.comb};
}

MhcBlend Connector::blend(const Tensor& result) const {
  return {streams_, buffers_->gates.comb, result, buffers_->gates.post};
}

}  // namespace mxfour::model
