#include "model/v4_layer.h"

#include <algorithm>

namespace mxfour::model {
namespace {

/// Contiguous rows that are as wide as `like`'s, in a buffer with room for them.
Tensor shaped_like(const Tensor& like, const Tensor& buffer) {
  return reshaped(buffer, {like.shape[0], like.shape[1]});
}

}  // namespace

void V4Layer::forward(bool follows) const {
  if (follows) {  // only the buffers of the connection before count, and all layers have the same
    connector(kAttention).follow(connector(kExperts), buffers.branch);
  } else {
    if (is_v41()) run(FirstStream{sizes.tokens, v4_.streams, b_.pres[kExperts].as<float>()});
    connector(kAttention).project();
  }
  tap(index);
  open(kAttention);
  attend(false);
  connector(kExperts).follow(connector(kAttention), b_.attended);
  open(kExperts);
  route_and_share();
  run_experts(b_.shared);
}

void V4Layer::add_branch(const Tensor& out) const {
  connector(kExperts).close(buffers.branch, out);
}

void V4Layer::finish(const Tensor& out) const {
  const Tensor& gain = model.weights().gain;
  if (const std::optional<Connection>& connection = model.weights().connection) {
    const Connector last(model, *connection, gain, buffers.x, b_.sums[kAttention], b_.connections,
                         context);
    last.follow(connector(kExperts), buffers.branch);
    last.open({.normed = out, .sum = pass.unnormed});
  } else {
    const Tensor sum = pass.unnormed.value_or(b_.attended);
    add_branch(buffers.x);
    mhc_blend({in_groups_of(buffers.x, sum.shape[1]), in_groups_of(b_.pres[kExperts], 1), {}, {}},
              in_groups_of(sum, sum.shape[1]), {}, context);
    rms_norm(sum, {gain, architecture.eps}, out, context);
  }
  tap(index + 1);
}

/// Quantising has the gradient of the identity. The routed experts' result is always kept.
void V4Layer::backward(const Backward& back) const {
  const GradientBuffers& grads = back.buffers;
  const LayerGradients& wanted = back.gradients;
  const bool recomputes = back.keep != Keep::kAll;
  if (recomputes) {
    connector(kAttention).project();
    open(kAttention);
    attend(back.keep == Keep::kAttention);
    connector(kExperts).follow(connector(kAttention), b_.attended);
  }
  open(kExperts);
  if (recomputes) route_and_share();

  connector(kExperts).close_backward(buffers.branch, back.grad_out, grads.result);
  experts_backward(grads.result, grads.normed, back);
  shared_backward(back);
  connector(kExperts).open_backward(grads.normed, route_backward(back), wanted.x,
                                    wanted.connections[kExperts]);

  open(kAttention);
  connector(kAttention).close_backward(b_.attended, wanted.x, grads.result);
  const std::optional<Tensor> more = attention_backward(back);
  connector(kAttention).open_backward(grads.normed, more, wanted.x, wanted.connections[kAttention]);
}

Connector V4Layer::connector(Sublayer sublayer) const {
  const bool is_first = sublayer == kAttention;
  return {model,
          own_.connections[sublayer],
          is_first ? weights.attention_gain : weights.experts_gain,
          is_first ? buffers.x : buffers.middle,
          b_.sums[sublayer],
          b_.connections,
          context};
}

void V4Layer::open(Sublayer sublayer) const {
  Opening opening{buffers.normed};
  if (v4_.qdq_block != 0) opening.quantised = b_.quantised;
  if (is_v41()) {
    opening.own_pre = b_.pres[sublayer];
    opening.given_pre = b_.pres[1 - sublayer];
  }
  connector(sublayer).open(opening);
}

// The attention

void V4Layer::attend(bool has_heads) const {
  const SparseAttention layer = attention();
  SparseRows own = rows();
  project(kQkv, quantised(), buffers.qkv);
  if (own_.compressing) multiply(*own_.compressing, buffers.normed, own.projected.value(), context);
  run(NormBeforeFp8{before_fp8(buffers.qkv, b_.low_queries), weights.query_gain.value().as<float>(),
                    architecture.eps});
  if (own.chosen && !has_heads) {  // first, so that its weights arrive during the norm
    multiply(own_.index_query.value(), b_.low_queries, b_.index_queries, context);
    own.index_queries = in_groups_of(b_.index_queries, kIndexSize);
  }
  project(kQuery, b_.low_queries, b_.queries);
  sparse_store(layer, sizes.sparse, own, context);
  if (!has_heads) sparse_attend(layer, sizes.sparse, own, context);

  const auto& [groups, outputs, inputs, unused] = own_.narrow.values.shape;
  if (is_v41()) quantise(buffers.heads);
  const Projection narrow{own_.narrow, in_groups_of(b_.narrow, outputs)};
  dense_forward({&narrow, 1}, in_groups_of(buffers.heads, inputs), {}, context);
  quantise(b_.narrow);
  project(kOut, b_.narrow, b_.attended);
}

/// From `result` to `normed`. Returns the compressor's part of that.
std::optional<Tensor> V4Layer::attention_backward(const Backward& back) const {
  const GradientBuffers& grads = back.buffers;
  const auto& [groups, outputs, inputs, unused] = own_.narrow.values.shape;
  const Tensor grad_narrow = shaped_like(b_.narrow, grads.inner);
  add_to(grad_narrow, project_backward(kOut, b_.narrow, grads.result, grad_narrow, back));
  dense_backward(own_.narrow, in_groups_of(grad_narrow, outputs), in_groups_of(grads.heads, inputs),
                 false, context);

  const int size = architecture.head_size;
  const int64_t pooled = (v4_.ratios[index] == kFineRatio ? 4L : 2L) * size;
  const Tensor grad_projected = reshaped(grads.outer, {sizes.tokens, pooled});
  sparse_backward(attention(), sizes.sparse, rows(), back.attention.lengths,
                  {in_groups_of(grads.heads, size), keys_of(grads.qkv), grad_projected}, context);

  const Tensor grad_low = shaped_like(b_.low_queries, grads.inner);
  add_to(grad_low, project_backward(kQuery, b_.low_queries, grads.heads, grad_low, back));
  run(Unnorm{sizes.tokens, static_cast<int>(grad_low.shape[1]),
             weights.query_gain.value().as<float>(), architecture.eps, rows_in(buffers.qkv),
             rows_in(grad_low), rows_in<Bf16>(grads.qkv)});
  add_to(grads.normed, project_backward(kQkv, quantised(), grads.qkv, grads.normed, back));
  if (!own_.compressing) return std::nullopt;
  multiply_back(grad_projected, {rows_of(own_.compressing->weight, 0, pooled)}, grads.result,
                context);
  return grads.result;
}

SparseAttention V4Layer::attention() const {
  const int ratio = v4_.ratios[index];
  const auto cache = [&](LayerKind kind) {
    const Tensor given = pages(kind);
    if (sizes.sparse.pages == 0) return given;
    return reshaped(b_.pages[kind], {sizes.sparse.pages, given.shape[1]});
  };
  SparseAttention layer{ratio,
                        {},
                        architecture.eps,
                        weights.key_gain.value(),
                        weights.sinks.value(),
                        own_.compressor,
                        own_.indexer,
                        cache(kFull),
                        cache(kWindowed)};
  std::ranges::copy(ratio == 0 ? architecture.frequencies : v4_.compressed_frequencies,
                    layer.frequencies.begin());
  return layer;
}

/// Without the indexer's queries.
SparseRows V4Layer::rows() const {
  const int size = architecture.head_size;
  SparseRows own{.words = attention_words(kWindowed),
                 .queries = in_groups_of(b_.queries, size),
                 .keys = keys_of(buffers.qkv),
                 .out = in_groups_of(buffers.heads, size),
                 .factors = b_.factors,
                 .pooled = b_.pooled,
                 .log_totals = buffers.log_totals};
  if (own_.compressing) own.projected = columns_of(b_.projected, own_.compressing->weight.shape[0]);
  if (own_.indexer && sizes.sparse.scored > 0) own.chosen = b_.chosen;
  return own;
}

Tensor V4Layer::keys_of(const Tensor& qkv) const {
  return columns_of(qkv, architecture.head_size, b_.low_queries.shape[1]);
}

// The router and the shared expert

/// The activation lets no later kernel start before the router's product has ended. So the choice,
/// which is one warp's long chain of steps, can run beside the rest of the shared expert.
void V4Layer::route_and_share() const {
  const auto& [ids, shares] = buffers.routing;
  if (own_.choices) {
    run(RouteByToken{sizes.tokens, architecture.top_k,
                     pass.words.as<int32_t>() + first_word(kTokens, sizes.tokens),
                     pass.drawn ? pass.drawn->as<Scored>() : nullptr, own_.choices->as<int64_t>(),
                     ids.as<int32_t>()});
  }
  multiply(weights.router.value(), buffers.normed, logits(), context);
  project(kSharedUp, quantised(), buffers.gates);
  Context waiting = context;
  waiting.overlap = std::min(context.overlap, Overlap::kPrepare);
  launch(&Backend::run, ActivateBeforeFp8{before_fp8(buffers.gates, buffers.activation), v4_.limit},
         model.device(), waiting);
  project(kSharedDown, buffers.activation, b_.shared);

  RouteProblem choice = route_problem();
  choice.is_independent = true;
  launch(&Backend::route, choice, model.device(), context);
}

/// From `result`, which it then uses up. It adds to `normed`.
void V4Layer::shared_backward(const Backward& back) const {
  const GradientBuffers& grads = back.buffers;
  const Tensor grad = shaped_like(buffers.activation, grads.inner);
  const Tensor grad_gates = shaped_like(buffers.gates, grads.outer);
  add_to(grad, project_backward(kSharedDown, buffers.activation, grads.result, grad, back));
  run(Deactivate{sizes.tokens, static_cast<int>(grad.shape[1]), v4_.limit, rows_in(buffers.gates),
                 rows_in(grad), rows_in<Bf16>(grad_gates)});
  add_to(grads.result, project_backward(kSharedUp, quantised(), grad_gates, grads.result, back));
  add_to(grads.normed, grads.result);
}

// The inputs of FP8 projections

const Tensor& V4Layer::quantised() const {
  return v4_.qdq_block != 0 ? b_.quantised : buffers.normed;
}

void V4Layer::quantise(const Tensor& x) const {
  if (v4_.qdq_block == 0) return;
  launch(&Backend::qdq,
         {rows_in(x), rows_in<Bf16>(x), x.shape[0], static_cast<int>(x.shape[1]), v4_.qdq_block},
         x.device, context);
}

BeforeFp8 V4Layer::before_fp8(const Tensor& x, const Tensor& out) const {
  return {sizes.tokens, static_cast<int>(out.shape[1]), v4_.qdq_block, rows_in(x),
          rows_in<Bf16>(out)};
}

}  // namespace mxfour::model
