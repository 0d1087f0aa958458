#include "model/steps.h"

namespace mxfour::model {
namespace {

Projection projection_of(const Linear& linear, const Tensor& out) {
  Projection projection{dense_of(linear), in_one_group(out)};
  if (linear.bias) projection.bias = reshaped(*linear.bias, {1, linear.bias->shape[0]});
  return projection;
}

}  // namespace

void multiply(const Linear& linear, const Tensor& x, const Tensor& out, const Context& context,
              DenseOptions options) {
  const Projection projection = projection_of(linear, out);
  dense_forward({&projection, 1}, in_one_group(x), options, context);
}

void multiply_back(const Tensor& grad, const Linear& linear, const Tensor& out,
                   const Context& context) {
  dense_backward(dense_of(linear), in_one_group(grad), in_one_group(out), false, context);
}

NormProblem norm_of(const Architecture& architecture, const Tensor& x, const Tensor& gain,
                    const Tensor& out) {
  NormProblem problem{};
  problem.rows = static_cast<int>(x.shape[0]);
  problem.columns = static_cast<int>(x.shape[1]);
  problem.eps = architecture.eps;
  problem.branch_scale = architecture.branch_scale;
  problem.gain = {gain.data, gain.dtype == DType::kBFloat16, architecture.norms_round_first};
  problem.x = x.data;
  problem.out = out.data;
  return problem;
}

LookUpProblem look_up(const Tensor& table, const int32_t* indices, float scale, const Tensor& out) {
  LookUpProblem problem{};
  problem.columns = static_cast<int>(table.shape[1]);
  problem.copies = static_cast<int>(out.shape[1] / table.shape[1]);
  problem.rows = static_cast<int>(out.shape[0]) * problem.copies;
  problem.multiplier = scale;
  problem.table = table.as<Bf16>();
  problem.indices = indices;
  problem.out = out.as<Bf16>();
  return problem;
}

void Steps::tap(int entered) const {
  const auto columns = static_cast<int>(model.hidden_size());
  for (int64_t i = 0; i < std::ssize(pass.taps); ++i) {
    if (pass.taps[i] != entered) continue;
    run(Tap{sizes.tokens, columns, model.streams(), rows_in(buffers.x),
            rows_in<Bf16>(columns_of(pass.tapped, columns, i * columns))});
  }
}

void Steps::run(const Tasks& tasks) const { launch(&Backend::run, tasks, model.device(), context); }

void Steps::add(const Tensor* x, const Tensor& branch, float scale, const Tensor& out) const {
  launch(&Backend::add,
         {out.size(), scale, x == nullptr ? nullptr : x->as<Bf16>(), branch.as<Bf16>(),
          out.as<Bf16>()},
         out.device, context);
}

void Steps::add_to(const Tensor& total, const std::optional<Tensor>& more) const {
  if (more) add(&total, *more, 1, total);
}

Tensor Steps::pages(LayerKind kind) const {
  const int64_t count = sizes.pages[kind];
  const int64_t before = model.page_bytes(kind, index);
  return Tensor::dense(pass.cache[kind].as<char>() + count * before, DType::kUInt8,
                       {count, model.page_bytes(kind, index + 1) - before}, model.device());
}

Tensor Steps::attention_words(LayerKind kind) const {
  const int first = sizes.attention_words[kind];
  return rows_of(pass.words, first, sizes.words - first);
}

// The projections

std::optional<DenseLora> Steps::lora_of(const Range& range, Site site) const {
  return range.adapter == nullptr ? std::nullopt : range.adapter->layers()[index].dense[site];
}

void Steps::project(Site site, const Tensor& x, const Tensor& out) const {
  for (const Range& range : sizes.ranges) {
    const auto own = [&](const Tensor& tensor) {
      return rows_of(tensor, range.first, range.count);
    };
    if (const std::optional<DenseLora> lora = lora_of(range, site)) {
      const Tensor low = reshaped(own(buffers.low[site]), {range.count, lora->a.shape[0]});
      project_adapted(site, *lora, own(x), low, own(out));
    } else {
      multiply(projections_at(model, index, site).whole(), own(x), own(out), context);
    }
  }
}

/// A's rows ride along with those of a BF16 weight, so there the adapter costs one more launch.
void Steps::project_adapted(Site site, const DenseLora& lora, const Tensor& x, const Tensor& low,
                            const Tensor& out) const {
  const auto [linear, parts, ends] = projections_at(model, index, site);
  const Tensor sums = reshaped(buffers.sums, {x.shape[0], out.shape[1]});
  if (linear->scales) {
    multiply({lora.a}, x, low, context);
    multiply(*linear, x, sums, context);
  } else {
    const Projection projections[] = {projection_of(*linear, sums), projection_of({lora.a}, low)};
    dense_forward(projections, in_one_group(x), {.second_rides = true}, context);
  }
  launch(&Backend::expand,
         {static_cast<int>(x.shape[0]),
          static_cast<int>(out.shape[1]),
          static_cast<int>(lora.b.shape[0]),
          parts,
          {static_cast<int>(ends[0]), static_cast<int>(ends[1])},
          sums.as<float>(),
          low.as<float>(),
          lora.b.as<float>(),
          out.as<Bf16>()},
         x.device, context);
}

std::optional<Tensor> Steps::project_backward(Site site, const Tensor& x, const Tensor& grad,
                                              const Tensor& grad_x, const Backward& back) const {
  multiply_back(grad, projections_at(model, index, site).whole(), grad_x, context);
  const std::optional<DenseLora> lora = lora_of(sizes.ranges.front(), site);
  if (!lora) return std::nullopt;
  if (!lora->spread_b) fail("model", "an adapter's backward pass needs its spread_b");
  const int64_t ranks = lora->spread_b->shape[0];
  const Tensor grad_low = columns_of(back.buffers.low, ranks);
  const Tensor more = reshaped(back.buffers.more, {x.shape[0], x.shape[1]});
  multiply({*lora->spread_b}, grad, grad_low, context, {.invariant = false});
  multiply_back(grad_low, {rows_of(lora->a, 0, ranks)}, more, context);

  if (const std::optional<DenseLoraGradients>& wanted = back.gradients.dense[site]) {
    const Tensor transposed = rows_of(back.buffers.low_transposed, 0, ranks);
    launch(&Backend::transpose, transposing(buffers.low[site], transposed), x.device, context);
    multiply_back(transposed, {grad}, wanted->b, context);
    launch(&Backend::transpose, transposing(grad_low, transposed), x.device, context);
    multiply_back(transposed, {x}, wanted->a, context);
  }
  return more;
}

// The router

RouteProblem Steps::route_problem() const {
  const V4Weights* v4 = weights.v4 ? &*weights.v4 : nullptr;
  return {.tokens = sizes.tokens,
          .experts = static_cast<int>(logits().shape[1]),
          .top_k = architecture.top_k,
          .is_f32 = buffers.logits.dtype == DType::kFloat32,
          .weights_are_f32 = architecture.wide_routing,
          .scoring = architecture.scoring,
          .chooses = v4 == nullptr || !v4->choices,
          .scale = architecture.v4 ? architecture.v4->route_scale : 1,
          .bias = v4 != nullptr && v4->router_bias ? v4->router_bias->as<float>() : nullptr,
          .logits = buffers.logits.data,
          .ids = buffers.routing.ids.as<int32_t>(),
          .weights = buffers.routing.weights.data,
          .grad_logits = nullptr,
          .grad_stride = 0};
}

Tensor Steps::logits() const {
  return reshaped(buffers.logits, {sizes.tokens, weights.router.value().weight.shape[0]});
}

/// Without a router, every token goes to expert 0 with a weight of 1.
Routing Steps::routing(int first, int count) const {
  const auto column = [&](TokenWords array, DType type) {
    return Tensor::dense(pass.words.as<int32_t>() + first_word(array, sizes.tokens), type,
                         {count, 1}, pass.words.device);
  };
  if (!weights.router) return {column(kZeros, DType::kInt32), column(kOnes, DType::kFloat32)};
  return {rows_of(buffers.routing.ids, first, count),
          rows_of(buffers.routing.weights, first, count)};
}

std::optional<Tensor> Steps::route_backward(const Backward& back) const {
  if (!weights.router) return std::nullopt;
  const Tensor more = reshaped(back.buffers.more, {sizes.tokens, model.hidden_size()});
  mxfour::route_backward(logits(), {architecture.scoring, route_problem().scale},
                         buffers.routing.ids, back.buffers.weights, back.buffers.logits, context);
  multiply_back(back.buffers.logits, *weights.router, more, context);
  return more;
}

// The experts

/// Outside, neighbours with one adapter make one call, since all ranks must make equally many.
void Steps::run_experts(const std::optional<Tensor>& addend) const {
  const Buffers& b = buffers;
  const std::vector<Range>& ranges = sizes.ranges;
  const std::optional<Experts>& experts = weights.experts;
  for (size_t i = 0; i < ranges.size(); ++i) {
    Range range = ranges[i];
    while (!experts && i + 1 < ranges.size() && ranges[i + 1].adapter == range.adapter)
      range.count += ranges[++i].count;
    const Tensor x = rows_of(b.normed, range.first, range.count);
    const Tensor out = rows_of(b.branch, range.first, range.count);
    const Routing own = routing(range.first, range.count);
    if (experts) {
      experts_forward(
          adapted(*experts, range.adapter, index), x, own, out, b.status,
          b.saved.empty() ? std::nullopt : std::optional(b.saved[i]), context,
          addend ? std::optional(rows_of(*addend, range.first, range.count)) : std::nullopt);
    } else {
      if (addend) add(nullptr, rows_of(*addend, range.first, range.count), 1, out);
      pass.outside(index, range.adapter, x, own, out);
    }
  }
}

void Steps::experts_backward(const Tensor& grad, const Tensor& grad_x, const Backward& back) const {
  const Buffers& b = buffers;
  const Tensor& grad_weights = back.buffers.weights;
  if (!weights.experts)
    return back.outside(b.normed, routing(0, sizes.tokens), grad, grad_x, grad_weights);
  for (size_t i = 0; i < sizes.ranges.size(); ++i) {
    const Range& range = sizes.ranges[i];
    const auto own = [&](const Tensor& tensor) {
      return rows_of(tensor, range.first, range.count);
    };
    const Experts experts = adapted(*weights.experts, range.adapter, index);
    const Routing slots = routing(range.first, range.count);
    if (back.keep != Keep::kAll)
      experts_save(experts, own(b.normed), slots, b.status, b.saved[i], context);
    mxfour::experts_backward(
        experts, own(grad), slots, b.saved[i],
        {own(grad_x), weights.router ? std::optional(own(grad_weights)) : std::nullopt,
         back.gradients.gate_up, back.gradients.down, i > 0},
        context);
  }
}

}  // namespace mxfour::model
