// From the target's taps to the keys of all of a block drafter's layers, in two products.
#include <algorithm>

#include "model/layer.h"
#include "mxfour/block_drafter.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "drafter";

/// The words are each token's position, and then each one's slot.
int64_t slots_at(int64_t tokens) { return round_up(tokens, 4); }

struct ContextBuffers {
  Tensor turns;
  Tensor joined;
  Tensor normed;
  Tensor keys;
  DenseOptions options;
  std::span<std::byte> scratch;

  ContextBuffers(Arena& arena, const BlockDrafter& drafter, int64_t tokens) {
    const Model& layers = drafter.layers();
    const BlockWeights& own = drafter.weights();
    const Architecture& a = layers.architecture();
    const auto rows = [&](int64_t columns) {
      return model::take(arena, layers, DType::kBFloat16, tokens, columns);
    };
    turns = rows(model::turn_columns(a));
    joined = rows(layers.hidden_size());
    normed = rows(layers.hidden_size());
    keys = rows(own.keys.weight.shape[0]);
    options = {.qdq_block = a.v4 ? a.v4->qdq_block : 0};
    scratch =
        arena.take_bytes(dense_workspace_bytes(model::dense_of(own.context), tokens, options));
  }
};

sparse::Remember for_window(const BlockDrafter& drafter, const Tensor& keys, const Tensor& cache) {
  const Architecture& a = drafter.layers().architecture();
  sparse::Remember step{};
  step.p.shape = a.v4.value().attention;
  step.p.sizes.tokens = static_cast<int>(keys.shape[0]);
  step.p.eps = a.eps;
  step.p.windowed = cache.as<uint8_t>();
  step.p.key_gain = drafter.weights().key_gains.as<float>();
  step.p.keys = {keys.as<Bf16>(), a.head_size};
  std::ranges::copy(a.frequencies, step.p.frequencies);
  return step;
}

ContextProblem for_heads(const BlockDrafter& drafter, const ContextBuffers& b,
                         const Tensor& cache) {
  const Architecture& a = drafter.layers().architecture();
  ContextProblem problem{};
  problem.sizes.tokens = static_cast<int>(b.keys.shape[0]);
  problem.kv_heads = a.kv_heads;
  problem.size = a.head_size;
  problem.eps = a.eps;
  problem.qkv = b.keys.as<Bf16>();
  problem.turns = b.turns.as<Bf16>();
  problem.key_gain = drafter.weights().key_gains.as<Bf16>();
  problem.cache = cache.as<Bf16>();
  return problem;
}

}  // namespace

std::vector<int32_t> BlockDrafter::plan_context(Batch batch, int pages, int rows) const {
  std::vector<int32_t> words;
  std::vector<int32_t> slots;
  for (const Sequence& sequence : batch) {
    const std::span<const int32_t> own = sequence.pages[kind()];
    for (int at = sequence.start; at < sequence.start + std::ssize(sequence.tokens); ++at) {
      const int32_t page =
          at >= 0 && at / kPageTokens < std::ssize(own) ? own[at / kPageTokens] : -1;
      if (page < 0 || page >= pages)
        fail(kWhere, "position ", at, " has none of the ", pages, " pages");
      words.push_back(at);
      slots.push_back(page * kPageTokens + at % kPageTokens);
    }
  }
  words.resize(slots_at(std::max<int64_t>(rows, std::ssize(words))));
  slots.resize(words.size(), -1);
  words.insert(words.end(), slots.begin(), slots.end());
  return words;
}

int64_t BlockDrafter::context_workspace_bytes(int tokens) const {
  Arena arena;
  std::ignore = ContextBuffers(arena, *this, tokens);
  return arena.used();
}

void BlockDrafter::remember(const Tensor& tapped, const Tensor& words, const Tensor& cache,
                            const Context& context) const {
  const Arguments arguments(kWhere, layers_.device());
  const Architecture& a = layers_.architecture();
  const int64_t tokens = tapped.shape[0];
  const auto* positions =
      arguments.aligned<int32_t>("words", words, DType::kInt32, {2 * slots_at(tokens)});
  std::ignore = arguments.aligned<void>("cache", cache, DType::kUInt8, {kAny});
  Arena arena(context.workspace.data());
  const ContextBuffers b(arena, *this, tokens);
  Context inner = arguments.resolve(context, arena.used());
  inner.workspace = b.scratch;
  if (tokens == 0) return;

  LookUpProblem turns{};
  turns.rows = static_cast<int>(tokens);
  turns.indices = positions;
  model::ask_for_turns(turns, a, positions, b.turns);
  if (!a.v4) arguments.backend().look_up(turns, layers_.device(), inner);
  model::multiply(weights_.context, tapped, b.joined, inner, b.options);
  rms_norm(b.joined, model::norm_with(a, weights_.context_gain), b.normed, inner);
  model::multiply(weights_.keys, b.normed, b.keys, inner, b.options);

  const auto placed = [&](auto problem) {
    problem.layers = static_cast<int>(a.windowed.size());
    problem.pages = static_cast<int>(cache.size() / page_bytes());
    problem.slots = positions + slots_at(tokens);
    return problem;
  };
  if (!a.v4)
    return arguments.backend().store_context(placed(for_heads(*this, b, cache)), cache.device,
                                             inner);
  sparse::Remember step = placed(for_window(*this, b.keys, cache));
  step.positions = positions;
  arguments.backend().run(step, cache.device, inner);
}

}  // namespace mxfour
