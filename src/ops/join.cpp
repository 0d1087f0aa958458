#include "mxfour/model.h"
#include "ops/arguments.h"

namespace mxfour {

void join_factors(std::span<const Factors> parts, const DenseLora& out, const Context& context) {
  const Arguments arguments("adapter", out.a.device);
  const int64_t count = std::ssize(parts);
  if (count < 1 || count > 3)
    fail("adapter", "one to three projections can be joined, got ", count);
  const int64_t rank = out.b.shape[0];
  const int64_t inputs = out.a.shape[1];
  arguments.at_most("the rank", rank, Lora::kMaxRank);
  JoinProblem problem{};
  for (const Factors& part : parts) {
    const int64_t own_rank = part.a.shape[0];
    arguments.at_most("a projection's rank", own_rank, rank);
    problem.given[problem.parts++] = {arguments.floats("A", part.a, {own_rank, inputs}),
                                      arguments.floats("B", part.b, {kAny, own_rank}),
                                      static_cast<int>(own_rank), problem.outputs,
                                      problem.outputs + static_cast<int>(part.b.shape[0])};
    problem.outputs += static_cast<int>(part.b.shape[0]);
  }
  problem.rank = static_cast<int>(rank);
  problem.inputs = static_cast<int>(inputs);
  problem.a = arguments.dense<Bf16>("a", out.a, {DType::kBFloat16}, {2 * count * rank, inputs});
  problem.b = arguments.floats("b", out.b, {rank, problem.outputs});
  if (out.spread_b) {
    problem.spread_b = arguments.dense<Bf16>("spread_b", *out.spread_b, {DType::kBFloat16},
                                             {count * rank, problem.outputs});
  }
  arguments.run(arguments.backend().join, problem, rank, context);
}

}  // namespace mxfour
