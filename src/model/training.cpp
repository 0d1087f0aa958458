#include "mxfour/training.h"

#include <algorithm>

#include "model/layer.h"
#include "ops/arguments.h"
#include "ops/views.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "training";

Adapter for_one_layer(const Model& model, const LayerPass& pass) {
  std::vector<LayerAdapter> layers(model.weights().layers.size());
  if (pass.layer < 0 || pass.layer >= std::ssize(layers))
    fail(kWhere, "there is no layer ", pass.layer);
  layers[pass.layer] = pass.adapter;
  return Adapter(std::move(layers));
}

BatchSizes with_adapter(BatchSizes sizes, const Adapter& adapter) {
  for (BatchSizes::Range& range : sizes.ranges) range.adapter = &adapter;
  return sizes;
}

}  // namespace

/// One layer's pass, laid out in a workspace. Without one, it only measures.
struct Training::Setup {
  Adapter adapter;
  BatchSizes sizes;
  Arena arena;
  model::Keeping keeping;
  std::optional<model::GradientBuffers> gradients;
  model::Buffers buffers;

  Setup(const Training& training, const LayerPass& pass, bool is_backward, void* workspace)
      : adapter(for_one_layer(*training.model_, pass)),
        sizes(with_adapter(training.plan_.sizes, adapter)),
        arena(workspace),
        keeping{pass.layer, pass.keep, is_backward, Arena(pass.kept.data)},
        gradients(is_backward ? std::optional(take_gradients(training)) : std::nullopt),
        buffers(arena, *training.model_, sizes, &keeping,
                gradients ? gradients->scratch_bytes : 0) {
    buffers.x = pass.x;
    buffers.turns = pass.turns;
  }

  model::GradientBuffers take_gradients(const Training& training) {
    const LayerKind kind = model::kind_of(training.model_->architecture(), keeping.layer);
    return {arena, *training.model_, keeping.layer, sizes, training.attention_[kind]};
  }

  /// Checks the pass and the `others` that are shaped like its x. Returns the ops' context.
  [[nodiscard]] Context check(const Model& model, const LayerPass& pass,
                              std::initializer_list<Tensor> others, const Context& context) const {
    const Arguments arguments(kWhere, model.device());
    const auto check_rows = [&](std::string_view name, const Tensor& rows, int64_t columns) {
      std::ignore = arguments.aligned<Bf16>(name, rows, DType::kBFloat16, {sizes.tokens, columns});
    };
    model.check(adapter);
    check_rows("x", pass.x, model.hidden_size());
    check_rows("turns", pass.turns, model.architecture().head_size);
    for (const Tensor& rows : others) check_rows("a result", rows, model.hidden_size());
    std::ignore = arguments.aligned<int32_t>("words", pass.words, DType::kInt32, {sizes.words});
    std::ignore = arguments.aligned<void>("kept", pass.kept, DType::kUInt8, {keeping.kept.used()});
    const bool has_outside = keeping.is_backward ? !!pass.outside_gradients : !!pass.outside;
    if (!model.weights().layers[pass.layer].experts && !has_outside)
      fail(kWhere, "nothing runs the experts of layer ", pass.layer);
    Context inner = arguments.resolve(context, arena.used());
    inner.workspace = buffers.scratch;
    inner.overlap = std::min(inner.overlap, Overlap::kPrepare);  // activations serve as weights
    return inner;
  }
};

Training::Training(std::shared_ptr<const Model> model, std::span<const int> lengths)
    : model_(std::move(model)) {
  for (const int length : lengths) {
    if (length < 1 || length > kMaxSide)
      fail(kWhere, "a text must have from 1 to ", kMaxSide, " tokens, got ", length);
  }
  const std::vector<int32_t> zeros(lengths.empty() ? 0 : std::ranges::max(lengths));
  std::vector<Sequence> batch;
  for (const int length : lengths) batch.push_back({std::span(zeros).first(length)});
  plan_ = model_->plan(batch, {});
  Arguments(kWhere).at_most("the tokens of a batch", plan_.sizes.tokens, kMaxSide);
  for (const LayerKind kind : {kFull, kWindowed}) {
    if (model_->layers_of(kind) == 0) continue;
    const auto [sizes, words] =
        plan_attention_backward(plan_.sizes.attention[kind].shape, model_->device(), lengths);
    attention_[kind] = sizes;
    attention_words_[kind] = {std::ssize(plan_.words), std::ssize(words)};
    plan_.words.insert(plan_.words.end(), words.begin(), words.end());
  }
  plan_.sizes.words = static_cast<int>(plan_.words.size());
}

int64_t Training::kept_bytes(const LayerPass& pass) const {
  return Setup(*this, pass, false, nullptr).keeping.kept.used();
}

int64_t Training::workspace_bytes(const LayerPass& pass, bool backward) const {
  return Setup(*this, pass, backward, nullptr).arena.used();
}

void Training::begin(const Tensor& words, const Tensor& turns, const Context& context) const {
  const Arguments arguments(kWhere, model_->device());
  const Architecture& architecture = model_->architecture();
  LookUpProblem problem{};
  problem.rows = plan_.sizes.tokens;
  problem.indices = arguments.aligned<int32_t>("words", words, DType::kInt32, {plan_.sizes.words});
  std::ignore = arguments.aligned<Bf16>("turns", turns, DType::kBFloat16,
                                        {problem.rows, architecture.head_size});
  model::ask_for_turns(problem, architecture, words, turns);
  arguments.run(arguments.backend().look_up, problem, problem.rows, context);
}

void Training::forward(const LayerPass& pass, const Tensor& out, const Context& context) const {
  const Setup setup(*this, pass, false, context.workspace.data());
  const Context inner = setup.check(*model_, pass, {out}, context);
  const Pass shared{.words = pass.words, .hidden = {}, .outside = pass.outside};
  const model::Layer layer(*model_, pass.layer, setup.sizes, shared, setup.buffers, inner);
  layer.forward(false);
  layer.add_branch(out);
}

void Training::backward(const LayerPass& pass, const Tensor& grad_out,
                        const LayerGradients& gradients, const Context& context) const {
  const Setup setup(*this, pass, true, context.workspace.data());
  const Context inner = setup.check(*model_, pass, {grad_out, gradients.x}, context);
  if ((gradients.qkv && !pass.adapter.qkv) || (gradients.out && !pass.adapter.out))
    fail(kWhere, "a projection without an adapter has no factors' gradients");
  const LayerKind kind = model::kind_of(model_->architecture(), pass.layer);
  const auto [first, count] = attention_words_[kind];
  const Pass shared{.words = pass.words, .hidden = {}};
  model::Layer(*model_, pass.layer, setup.sizes, shared, setup.buffers, inner)
      .backward({pass.keep, grad_out, gradients, setup.gradients.value(), attention_[kind],
                 rows_of(pass.words, first, count), pass.outside_gradients});
}

void Training::finish(const Tensor& x, const Tensor& hidden, const Context& context) const {
  rms_norm(x, model::norm_with(model_->architecture(), model_->weights().gain), hidden, context);
}

void Training::finish_backward(const Tensor& x, const Tensor& grad_hidden, const Tensor& grad_x,
                               const Context& context) const {
  rms_norm_backward(x, model::norm_with(model_->architecture(), model_->weights().gain),
                    grad_hidden, grad_x, context);
}

}  // namespace mxfour
