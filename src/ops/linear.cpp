#include "mxfour/linear.h"

#include "ops/arguments.h"

namespace mxfour {
namespace {

void run(const Weights& weight, bool backward, const Tensor& in, const std::optional<Tensor>& bias,
         const Tensor& out, const Context& context, const std::optional<Lora>& lora) {
  const Arguments arguments("linear", weight.data.device);
  if (weight.shape.gated) fail("linear", "weight must not be prepared as a gated matrix");
  LinearProblem problem{};
  problem.weight = arguments.prepared("weight", weight, 1);
  problem.backward = backward;
  problem.in = arguments.rows<const Bf16>(backward ? "grad_out" : "x", in, DType::kBFloat16,
                                          {kAny, problem.inputs()});
  const int64_t tokens = in.shape[0];
  const int rank = arguments.rank_of("lora", lora);
  problem.update = arguments.update("lora", lora, 1, rank, weight.shape);
  const Context resolved = arguments.resolve(context, linear_workspace_bytes(weight, tokens, rank));
  problem.tokens = static_cast<int>(tokens);
  problem.bias = arguments.floats("bias", bias, {problem.outputs()});
  problem.out = arguments.rows<Bf16>(backward ? "grad_x" : "out", out, DType::kBFloat16,
                                     {tokens, problem.outputs()});
  if (tokens > 0) arguments.backend().linear(problem, arguments.device(), resolved);
}

}  // namespace

int64_t linear_workspace_bytes(const Weights& weight, int64_t tokens, int64_t rank) {
  const Arguments arguments("linear", weight.data.device);
  check_shape("linear", weight.shape);
  arguments.at_most("the number of tokens", tokens, kMaxSlots);
  arguments.at_most("the rank", rank, Lora::kMaxRank);
  return arguments.backend().linear_workspace_bytes(weight.shape, tokens, static_cast<int>(rank));
}

void linear_forward(const Weights& weight, const Tensor& x, const std::optional<Tensor>& bias,
                    const Tensor& out, const Context& context, const std::optional<Lora>& lora) {
  run(weight, false, x, bias, out, context, lora);
}

void linear_backward(const Weights& weight, const Tensor& grad_out, const Tensor& grad_x,
                     const Context& context, const std::optional<Lora>& lora) {
  run(weight, true, grad_out, std::nullopt, grad_x, context, lora);
}

}  // namespace mxfour
