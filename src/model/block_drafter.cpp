#include "mxfour/block_drafter.h"

#include <algorithm>
#include <bit>

#include "model/steps.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "drafter";

/// A block's window ends with its last row.
Architecture with_block(Architecture a, int rows) {
  if (rows < 2 || rows > kMaxDraftRows)
    fail(kWhere, "a block must have from 2 to ", kMaxDraftRows, " rows, got ", rows);
  if (a.v4) a.window = a.v4->attention.window += rows;
  return a;
}

int64_t markov_rank(const BlockWeights& weights) {
  return weights.markov ? weights.markov->tokens.shape[1] : 0;
}

/// After the layers' words come two for each guess: its row of the layers' result, and the token
/// before it. The draws' plans follow. With a Markov head there is a draw for each place.
struct Words {
  int64_t rows;
  int64_t previous;
  int64_t choices;
  int draws;

  Words(const BlockDrafter& drafter, const DraftSizes& sizes)
      : rows(sizes.layers.words),
        previous(rows + round_up(int64_t{drafter.guesses()} * sizes.anchors, 4)),
        choices(2 * previous - rows),
        draws(drafter.weights().markov ? drafter.guesses() : 1) {}
};

struct DraftBuffers {
  Tensor hidden;  // these two as the layers leave them
  std::optional<Tensor> unnormed;
  Tensor rows;
  Tensor states;  // which the confidence reads
  Tensor plain;   // logits, before the Markov head
  Tensor previous;
  Tensor drawn;
  std::span<std::byte> rest;

  DraftBuffers(Arena& arena, const BlockDrafter& drafter, const DraftSizes& sizes) {
    const Model& layers = drafter.layers();
    const BlockWeights& own = drafter.weights();
    const int64_t count = int64_t{drafter.guesses()} * sizes.anchors;
    const auto take = [&](int64_t height, int64_t width, DType type = DType::kBFloat16) {
      return model::take(arena, layers, type, height, width);
    };
    hidden = take(sizes.layers.tokens, layers.hidden_size());
    states = rows = take(count, layers.hidden_size());
    if (layers.architecture().v4 && own.confidence) {
      unnormed = take(sizes.layers.tokens, layers.hidden_size());
      states = take(count, layers.hidden_size());
    }
    plain = take(own.markov ? count : 0, layers.vocabulary(), DType::kFloat32);
    previous = take(count, markov_rank(own));
    drawn = in_groups_of(take(count, 2L * kScoredARow, DType::kInt32), 2);
    rest = arena.take_bytes(std::max(layers.workspace_bytes(sizes.layers),
                                     sample_workspace_bytes(count, layers.vocabulary())));
  }
};

}  // namespace

BlockDrafter::BlockDrafter(Architecture architecture, ModelWeights layers, BlockWeights weights)
    : layers_(with_block(std::move(architecture), weights.rows), std::move(layers)),
      weights_(std::move(weights)) {
  const Arguments arguments(kWhere, layers_.device());
  const Architecture& a = layers_.architecture();
  const BlockWeights& own = weights_;
  const int64_t count = std::ssize(a.windowed);
  const int64_t hidden = layers_.hidden_size();
  const auto check = [&](std::string_view name, const Tensor& tensor, DType type,
                         Arguments::Shape shape) {
    std::ignore = arguments.aligned<void>(name, tensor, type, shape);
  };
  if (guesses() > kMaxDraftTokens) fail(kWhere, "a block may guess ", kMaxDraftTokens, " tokens");
  if (own.mask < 0 || own.mask >= layers_.vocabulary())
    fail(kWhere, "its mask token ", own.mask, " is not among ", layers_.vocabulary());
  if (a.v4 ? std::ranges::any_of(a.v4->ratios, std::identity{}) : layers_.layers_of(kWindowed) > 0)
    fail(kWhere, "its layers must have full attention, or DeepSeek's window alone");
  if (!layers_.has_all_experts()) fail(kWhere, "it lacks some of its experts");
  if (a.heads > kStepRows * a.kv_heads && !a.v4)
    fail(kWhere, "it may have ", kStepRows, " heads to a key, got ", a.heads / a.kv_heads);
  check("context", own.context.weight, own.context.scales ? DType::kUInt8 : DType::kBFloat16,
        {hidden, std::ssize(own.taps) * hidden});
  check("keys", own.keys.weight, DType::kBFloat16,
        {count * (a.v4 ? 1 : 2 * a.kv_heads) * a.head_size, hidden});
  check("key_gains", own.key_gains, a.v4 ? DType::kFloat32 : DType::kBFloat16,
        {count, a.head_size});
  if (own.markov) {
    if (markov_rank(own) % 8 != 0) fail(kWhere, "markov_rank must be a multiple of 8");
    for (const Tensor& table : {own.markov->tokens, own.markov->logits})
      check("the Markov head", table, DType::kBFloat16, {layers_.vocabulary(), markov_rank(own)});
  }
  if (own.confidence)
    check("confidence", *own.confidence, DType::kFloat32, {hidden + markov_rank(own) + 1});
  if (own.adapter) layers_.check(*own.adapter);
}

void BlockDrafter::check(const Model& target) const {
  const auto same = [](std::string_view what, int64_t own, int64_t theirs) {
    if (own != theirs) fail(kWhere, "its ", what, " is ", own, ", and the model's is ", theirs);
  };
  same("vocabulary", layers_.vocabulary(), target.vocabulary());
  same("width", layers_.hidden_size(), target.hidden_size());
  const int64_t count = std::ssize(target.weights().layers);
  for (const int tap : weights_.taps) {
    if (tap < 0 || tap > count)
      fail(kWhere, "it reads layer ", tap - 1, ", and the model has ", count, " layers");
  }
  if (target.device() != layers_.device()) fail(kWhere, "it is not on the model's device");
  if (kind() == kWindowed && !target.architecture().v4)
    fail(kWhere, "it is DeepSeek-V4's, and the model is of another family");
}

DraftPlan BlockDrafter::plan(std::span<const Anchor> anchors, int pages, int least) const {
  const auto given = static_cast<int>(anchors.size());
  const int count = std::max(given, least);
  const int rows = weights_.rows;
  std::vector<int32_t> tokens(int64_t{given} * rows, weights_.mask);
  std::vector<Sequence> batch;
  for (int64_t first = 0; const auto& [token, own, choice] : anchors) {
    if (token < 0) fail(kWhere, "there is no token ", token);
    tokens[first] = token;
    batch.push_back({std::span(tokens).subspan(first, rows),
                     choice.position,
                     {own, own},
                     weights_.adapter.get(),
                     rows,
                     Role::kBlock});
    first += rows;
  }
  auto [sizes, words] = layers_.plan(batch, {pages, pages}, count * rows);
  DraftPlan plan{{std::move(sizes), count}, std::move(words)};

  const Words at(*this, plan.sizes);
  plan.words.resize(at.choices);
  std::vector<Choice> choices;
  for (int row = 0; row < guesses() * count; ++row) {
    const int place = row / count;
    const int anchor = row % count;
    plan.words[at.rows + row] = (anchor + 1) * rows - guesses() + place;
    if (anchor < given)
      plan.words[at.previous + row] = place == 0 ? anchors[anchor].token : ~(row - count);
    const Choice& own = anchors[std::min(anchor, given - 1)].choice;
    choices.push_back({own.sampling, own.position + place, -1, 0, own.edits});
  }
  const size_t each = choices.size() / at.draws;
  for (int i = 0; i < at.draws; ++i) {
    std::vector<int32_t> own =
        plan_sampling(std::span(choices).subspan(i * each, each), layers_.vocabulary());
    own.resize(std::bit_ceil(own.size()));
    plan.sizes.choice_words = static_cast<int>(own.size());
    plan.words.insert(plan.words.end(), own.begin(), own.end());
  }
  plan.sizes.words = static_cast<int>(plan.words.size());
  return plan;
}

int64_t BlockDrafter::workspace_bytes(const DraftSizes& sizes) const {
  Arena arena;
  std::ignore = DraftBuffers(arena, *this, sizes);
  return arena.used();
}

void BlockDrafter::draft(const DraftSizes& sizes, const DraftPass& pass,
                         const Context& context) const {
  const Device device = layers_.device();
  const Arguments arguments(kWhere, device);
  const int64_t count = int64_t{guesses()} * sizes.anchors;
  const auto* words = arguments.aligned<int32_t>("words", pass.words, DType::kInt32, {sizes.words});
  auto* out = arguments.dense<Guess>("guesses", pass.guesses, {DType::kInt32}, {count, 2});
  std::ignore = arguments.floats("logits", pass.logits, {count, layers_.vocabulary()});
  Arena arena(context.workspace.data());
  const DraftBuffers b(arena, *this, sizes);
  Context inner = arguments.resolve(context, arena.used());
  inner.workspace = b.rest;
  const Words at(*this, sizes);
  const auto gather = [&](const Tensor& table, int64_t first, const Tensor& rows) {
    LookUpProblem problem = model::look_up(table, words + first, 1, rows);
    problem.drawn = b.drawn.as<Scored>();
    arguments.backend().look_up(problem, device, inner);
  };

  layers_.forward(sizes.layers,
                  {.words = rows_of(pass.words, 0, sizes.layers.words),
                   .cache = {pass.cache, pass.cache},
                   .hidden = b.hidden,
                   .unnormed = b.unnormed},
                  inner);
  if (b.unnormed) gather(*b.unnormed, at.rows, b.states);
  gather(b.hidden, at.rows, b.rows);
  layers_.logits(b.rows, weights_.markov ? b.plain : pass.logits, inner, pass.compressed_head);

  const int64_t each = count / at.draws;
  for (int64_t i = 0; i < at.draws; ++i) {
    const auto own = [&](const Tensor& all) { return rows_of(all, i * each, each); };
    if (const std::optional<MarkovHead>& markov = weights_.markov) {
      gather(markov->tokens, at.previous + i * each, own(b.previous));
      const Projection sum{.weight = {as_one_matrix(markov->logits)},
                           .out = in_one_group(own(pass.logits)),
                           .addend = in_one_group(own(b.plain))};
      dense_forward({&sum, 1}, in_one_group(own(b.previous)), {}, inner);
    }
    sample(own(pass.logits), layers_.architecture().logit_scale,
           rows_of(pass.words, at.choices + i * sizes.choice_words, sizes.choice_words),
           own(b.drawn), inner);
  }
  arguments.backend().run(Judge{sizes.anchors, guesses(), static_cast<int>(layers_.hidden_size()),
                                static_cast<int>(markov_rank(weights_)), b.drawn.as<Scored>(),
                                weights_.confidence ? weights_.confidence->as<float>() : nullptr,
                                model::rows_in(b.states), model::rows_in(b.previous), out},
                          device, inner);
}

}  // namespace mxfour
