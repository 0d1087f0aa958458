#include "core/arena.h"
#include "ops/attention_arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kOp = "attention";

void lay_out(Arena& arena, const AttentionSizes& sizes, AttentionProblem& problem) {
  const AttentionShape& shape = sizes.shape;
  problem.own_pages =
      arena.take<Bf16>(int64_t{sizes.own_pages} * shape.kv_heads * 2 * kPageTokens * shape.size);
  problem.partials =
      arena.take<float>(int64_t{sizes.partials} * shape.heads * partial_floats(shape.size));
}

}  // namespace

int64_t attention_workspace_bytes(const AttentionSizes& sizes) {
  Arena arena;
  AttentionProblem problem{};
  lay_out(arena, sizes, problem);
  return arena.used();
}

AttentionProblem checked(const Arguments& arguments, const Tensor& qkv, const Attention& attention,
                         const AttentionSizes& sizes, const Tensor& out) {
  const auto [heads, kv_heads, size, window] = sizes.shape;
  const auto values = [&](std::string_view name, const std::optional<Tensor>& tensor,
                          Arguments::Shape shape) {
    return tensor ? arguments.aligned<Bf16>(name, *tensor, DType::kBFloat16, shape) : nullptr;
  };
  if (!(attention.scale > 0)) fail(kOp, "scale must be positive, got ", attention.scale);
  return {
      .sizes = sizes,
      .heads = heads,
      .kv_heads = kv_heads,
      .group = heads / kv_heads,
      .inverse_group = ceil_div(1 << kGroupShift, heads / kv_heads),
      .size = size,
      .window = window == 0 ? INT_MAX : window,
      .scale = attention.scale * kLog2E,
      .eps = attention.eps,
      .words = nullptr,
      .qkv = values("qkv", qkv, {sizes.tokens, heads + 2 * kv_heads, size}),
      .turns = values("turns", attention.turns, {sizes.tokens, size}),
      .sinks = attention.sinks
                   ? arguments.dense<Bf16>("sinks", *attention.sinks, {DType::kBFloat16}, {heads})
                   : nullptr,
      .query_gain = values("query_gain", attention.query_gain, {size}),
      .key_gain = values("key_gain", attention.key_gain, {size}),
      .cache = nullptr,
      .own_pages = nullptr,
      .partials = nullptr,
      .out = values("out", out, {sizes.tokens, heads, size}),
      .log_totals = arguments.floats("log_totals", attention.log_totals, {sizes.tokens, heads})};
}

void attend(const Tensor& qkv, const Attention& attention, const AttentionSizes& sizes,
            const Tensor& words, const Tensor& out, const Context& context) {
  const Arguments arguments(kOp, sizes.device);
  AttentionProblem problem = checked(arguments, qkv, attention, sizes, out);
  problem.words = arguments.aligned<int32_t>("words", words, DType::kInt32, {kAny});
  problem.cache =
      arguments.aligned<Bf16>("cache", attention.cache, DType::kBFloat16,
                              {kAny, problem.kv_heads, 2, int64_t{kPageTokens} * problem.size});
  if (attention.log_totals && sizes.steps > 0) fail(kOp, "only whole texts have log_totals");
  const Context resolved = arguments.resolve(context, attention_workspace_bytes(sizes));
  Arena arena(resolved.workspace.data());
  lay_out(arena, sizes, problem);
  if (sizes.steps + sizes.chunks > 0) arguments.backend().attend(problem, sizes.device, resolved);
}

}  // namespace mxfour
