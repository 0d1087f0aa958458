#include "mxfour/training.h"

#include <algorithm>
#include <numeric>

#include "model/layers.h"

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

bool routes_by_token(const Model& model) {
  return std::ranges::any_of(model.weights().layers, [](const LayerWeights& layer) {
    return layer.v4 && layer.v4->choices;
  });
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
    return {arena,
            *training.model_,
            keeping.layer,
            sizes,
            {training.attention_[kind], training.lengths_}};
  }

  /// Checks the pass and the `others` that are shaped like its x. Returns the ops' context.
  [[nodiscard]] Context check(const Model& model, const LayerPass& pass,
                              std::initializer_list<Tensor> others, const Context& context) const {
    const Arguments arguments(kWhere, model.device());
    const auto check_rows = [&](std::string_view name, const Tensor& rows, int64_t columns) {
      std::ignore = arguments.aligned<Bf16>(name, rows, DType::kBFloat16, {sizes.tokens, columns});
    };
    model.check(adapter);
    check_rows("x", pass.x, model.streams() * model.hidden_size());
    check_rows("turns", pass.turns, model::turn_columns(model.architecture()));
    for (const Tensor& rows : others) check_rows("a result", rows, pass.x.shape[1]);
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

/// DeepSeek-V4's last connection, likewise.
struct Training::Ending {
  Arena arena;
  model::ConnectionBuffers buffers;
  Tensor sums;
  std::span<std::byte> scratch;

  Ending(const Model& model, int tokens, bool is_backward, void* workspace)
      : arena(workspace),
        buffers(arena, model, tokens, is_backward),
        sums(model::take(arena, model, DType::kFloat32, tokens,
                         model::ConnectionBuffers::sum_columns(model))),
        scratch(arena.take_bytes(buffers.scratch_bytes)) {}

  /// Opens it to `normed`, and then calls go_on(connector).
  template <class GoOn>
  void open(const Model& model, const Tensor& x, const Tensor& normed, const Context& context,
            const GoOn& go_on) const {
    const Arguments arguments(kWhere, model.device());
    std::ignore = arguments.aligned<Bf16>("x", x, DType::kBFloat16,
                                          {sums.shape[0], model.streams() * model.hidden_size()});
    Context inner = arguments.resolve(context, arena.used());
    inner.workspace = scratch;
    const model::Connector last(model, model.weights().connection.value(), model.weights().gain, x,
                                sums, buffers, inner);
    last.project();
    last.open({normed});
    go_on(last);
  }
};

Training::Training(std::shared_ptr<const Model> model, std::span<const int> lengths,
                   std::span<const int32_t> tokens)
    : model_(std::move(model)), lengths_(lengths.begin(), lengths.end()) {
  const std::optional<V4Architecture>& v4 = model_->architecture().v4;
  if (model_->weights().layers[0].mlp || (v4 && v4->attention.is_v41))
    fail(kWhere, "a drafter's layers have no backward pass here");
  for (const int length : lengths) {
    if (length < 1 || length > kMaxSide)
      fail(kWhere, "a text must have from 1 to ", kMaxSide, " tokens, got ", length);
  }
  const int64_t count = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  Arguments(kWhere).at_most("the tokens of a batch", count, kMaxSide);
  const std::vector<int32_t> zeros(tokens.empty() && !routes_by_token(*model_) ? count : 0);
  if (tokens.empty()) tokens = zeros;
  if (std::ssize(tokens) != count || std::ranges::any_of(tokens, [](int32_t id) { return id < 0; }))
    fail(kWhere, "the texts need their ", count, " tokens, none of them negative");
  std::vector<Sequence> batch;
  for (const int length : lengths) {
    batch.push_back({tokens.first(length)});
    tokens = tokens.subspan(length);
  }
  plan_ = model_->plan(batch, {});
  for (const LayerKind kind : {kFull, kWindowed}) {
    if (model_->layers_of(kind) == 0 || model_->architecture().v4) continue;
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

int64_t Training::turn_columns() const { return model::turn_columns(model_->architecture()); }

void Training::begin(const Tensor& words, const Tensor& turns, const Context& context) const {
  const Arguments arguments(kWhere, model_->device());
  const Architecture& architecture = model_->architecture();
  LookUpProblem problem{};
  problem.rows = plan_.sizes.tokens;
  problem.indices = arguments.aligned<int32_t>("words", words, DType::kInt32, {plan_.sizes.words});
  std::ignore =
      arguments.aligned<Bf16>("turns", turns, DType::kBFloat16, {problem.rows, turn_columns()});
  model::ask_for_turns(problem, architecture,
                       problem.indices + first_word(model::kPositions, problem.rows), turns);
  arguments.run(arguments.backend().look_up, problem, turns.size(), context);
}

void Training::forward(const LayerPass& pass, const Tensor& out, const Context& context) const {
  const Setup setup(*this, pass, false, context.workspace.data());
  const Context inner = setup.check(*model_, pass, {out}, context);
  const Pass shared{.words = pass.words, .hidden = {}, .outside = pass.outside};
  model::with_layer({*model_, pass.layer, setup.sizes, shared, setup.buffers, inner},
                    [&](const auto& layer) {
                      layer.forward(false);
                      layer.add_branch(out);
                    });
}

void Training::backward(const LayerPass& pass, const Tensor& grad_out,
                        const LayerGradients& gradients, const Context& context) const {
  const Setup setup(*this, pass, true, context.workspace.data());
  const Context inner = setup.check(*model_, pass, {grad_out, gradients.x}, context);
  for (const Site site : model::kAllSites) {
    if (gradients.dense[site] && !pass.adapter.dense[site])
      fail(kWhere, "a projection without an adapter has no factors' gradients");
  }
  const LayerKind kind = model::kind_of(model_->architecture(), pass.layer);
  const auto [first, count] = attention_words_[kind];
  const Pass shared{.words = pass.words, .hidden = {}};
  const model::Backward back{pass.keep,
                             grad_out,
                             gradients,
                             setup.gradients.value(),
                             {attention_[kind], lengths_},
                             rows_of(pass.words, first, count),
                             pass.outside_gradients};
  model::with_layer({*model_, pass.layer, setup.sizes, shared, setup.buffers, inner},
                    [&](const auto& layer) { layer.backward(back); });
}

int64_t Training::finish_workspace_bytes(bool backward) const {
  if (!model_->architecture().v4) return 0;
  return Ending(*model_, plan_.sizes.tokens, backward, nullptr).arena.used();
}

void Training::finish(const Tensor& x, const Tensor& hidden, const Context& context) const {
  const Architecture& a = model_->architecture();
  if (!a.v4) return rms_norm(x, model::norm_with(a, model_->weights().gain), hidden, context);
  Ending(*model_, plan_.sizes.tokens, false, context.workspace.data())
      .open(*model_, x, hidden, context, [](const model::Connector& /*last*/) {});
}

void Training::finish_backward(const Tensor& x, const Tensor& grad_hidden, const Tensor& grad_x,
                               const std::optional<ConnectionGradients>& connection,
                               const Context& context) const {
  const Architecture& a = model_->architecture();
  if (!a.v4) {
    return rms_norm_backward(x, model::norm_with(a, model_->weights().gain), grad_hidden, grad_x,
                             context);
  }
  std::ignore = Arguments(kWhere, model_->device())
                    .aligned<Bf16>("grad_hidden", grad_hidden, DType::kBFloat16,
                                   {plan_.sizes.tokens, model_->hidden_size()});
  const Ending ending(*model_, plan_.sizes.tokens, true, context.workspace.data());
  ending.open(*model_, x, ending.buffers.grad_sum, context, [&](const model::Connector& last) {
    last.open_backward(grad_hidden, {}, grad_x, connection);
  });
}

}  // namespace mxfour
