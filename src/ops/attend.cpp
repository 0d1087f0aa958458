#include <algorithm>

#include "mxfour/decoding.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kOp = "attend";

AttentionProblem check(const Arguments& arguments, const CachedAttention& attention) {
  AttentionProblem p{};
  p.cache =
      arguments.dense<Bf16>("cache", attention.cache, {DType::kBFloat16}, {kAny, kAny, kAny, kAny});
  p.sinks = arguments.floats("sinks", attention.sinks, {kAny});
  const auto [sequences, kv_heads, slots, width] = attention.cache.shape;
  const int64_t heads = attention.sinks.shape[0];
  if (width != 64 && width != 128) fail(kOp, "heads must have 32 or 64 values, got ", width / 2);
  if (kv_heads < 1 || heads < 1 || heads % kv_heads != 0 || heads / kv_heads > kMaxGroup)
    fail(kOp, "1 to ", kMaxGroup, " heads must share each of ", kv_heads, " keys, got ", heads);
  if (slots < kTileKeys) fail(kOp, "the cache needs ", kTileKeys, " slots or more, got ", slots);
  if (attention.window < 0 || attention.window > slots)
    fail(kOp, "a window of ", attention.window, " does not fit ", slots, " slots");
  p.turns = arguments.dense<Bf16>("turns", attention.turns, {DType::kBFloat16}, {kAny, width / 2});
  const int64_t positions = attention.turns.shape[0];
  arguments.at_most("the number of heads", heads, 1024);
  arguments.at_most("the number of sequences", sequences, 1024);
  arguments.at_most("the number of positions", std::max(positions, slots), kMaxSide);
  p.tokens = static_cast<int>(sequences);
  p.heads = static_cast<int>(heads);
  p.kv_heads = static_cast<int>(kv_heads);
  p.size = static_cast<int>(width / 2);
  p.slots = static_cast<int>(slots);
  p.window = attention.window > 0 ? attention.window : p.slots;
  p.limit = static_cast<int>(attention.window > 0 ? positions : std::min(positions, slots));
  return p;
}

void check_tokens(const Arguments& arguments, const Tensor& qkv, const Tensor& out,
                  AttentionProblem& p) {
  p.qkv = arguments.dense<Bf16>("qkv", qkv, {DType::kBFloat16},
                                {p.tokens, p.heads + 2 * p.kv_heads, p.size});
  p.out = arguments.dense<Bf16>("out", out, {DType::kBFloat16}, {p.tokens, p.heads, p.size});
  for (const void* data : std::initializer_list<const void*>{p.qkv, p.out, p.cache, p.turns}) {
    if (reinterpret_cast<uintptr_t>(data) % 16 != 0)
      fail(kOp, "tensors must start on 16-byte boundaries");
  }
}

}  // namespace

void attend_prompt(const Tensor& qkv, const CachedAttention& attention, int64_t start,
                   const Tensor& out, const Context& context) {
  const Arguments arguments(kOp, qkv.device);
  AttentionProblem problem = check(arguments, attention);
  if (problem.tokens != 1) fail(kOp, "a prompt needs the cache of one sequence");
  if (start < 0 || start > problem.limit - qkv.shape[0])
    fail(kOp, qkv.shape[0], " tokens from position ", start, " do not fit in ", problem.limit);
  problem.tokens = static_cast<int>(qkv.shape[0]);
  problem.start = static_cast<int>(start);
  check_tokens(arguments, qkv, out, problem);
  arguments.run(arguments.backend().attend, problem, problem.tokens, context);
}

int64_t attend_step_workspace_bytes(const CachedAttention& attention) {
  const AttentionProblem p = check(Arguments(kOp, attention.cache.device), attention);
  return attention.cache.device.is_cuda()
             ? int64_t{p.tokens} * p.heads * p.spans() * (p.size + 2) * 4
             : 0;
}

void attend_step(const Tensor& qkv, const CachedAttention& attention, const Tensor& positions,
                 const Tensor& out, const Context& context) {
  const Arguments arguments(kOp, qkv.device);
  AttentionProblem problem = check(arguments, attention);
  check_tokens(arguments, qkv, out, problem);
  problem.positions =
      arguments.dense<int32_t>("positions", positions, {DType::kInt32}, {problem.tokens});
  const Context resolved = arguments.resolve(context, attend_step_workspace_bytes(attention));
  if (problem.tokens > 0) arguments.backend().attend(problem, qkv.device, resolved);
}

}  // namespace mxfour
