#include "mxfour/experts.h"

#include <limits>

#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kOp = "experts";
constexpr int64_t kMaxExperts = int64_t{1} << 20;
constexpr int64_t kMaxTopK = 4096;

Arguments arguments_of(const Experts& experts) {
  return Arguments(kOp, experts.gate_up.data.device);
}

BlockShape check_sizes(const Experts& experts, int64_t slots) {
  const MatrixShape& gate_up = experts.gate_up.shape;
  const MatrixShape& down = experts.down.shape;
  check_shape(kOp, gate_up);
  if (!gate_up.gated || down.gated) fail(kOp, "gate_up, and only gate_up, must be a gated matrix");
  if (down.rows != gate_up.columns || down.columns != gate_up.rows / 2) {
    fail(kOp, "down must be ", gate_up.columns, " x ", gate_up.rows / 2, " to follow gate_up, got ",
         down.rows, " x ", down.columns);
  }
  const int64_t count = experts.gate_up.data.shape[0];
  if (count < 1 || count > kMaxExperts) {
    fail(kOp, "there must be 1 to ", kMaxExperts, " experts, got ", count);
  }
  const Arguments arguments = arguments_of(experts);
  arguments.at_most("tokens times top-k", slots, kMaxSlots);
  return {.experts = static_cast<int>(count),
          .hidden = static_cast<int>(down.rows),
          .intermediate = static_cast<int>(down.columns),
          .gate_up_rank = arguments.rank_of("gate_up_lora", experts.gate_up_lora),
          .down_rank = arguments.rank_of("down_lora", experts.down_lora)};
}

Block check_block(const Arguments& arguments, const Experts& experts) {
  const BlockShape shape = check_sizes(experts, 0);
  const bool clamps = experts.recipe != Recipe::kSilu;
  if (clamps && !(experts.limit > 0)) fail(kOp, "limit must be positive, got ", experts.limit);
  return {
      .shape = shape,
      .gate_up = arguments.prepared("gate_up", experts.gate_up, shape.experts),
      .down = arguments.prepared("down", experts.down, shape.experts),
      .gate_up_bias = arguments.floats("gate_up_bias", experts.gate_up_bias,
                                       {shape.experts, experts.gate_up.shape.rows}),
      .down_bias = arguments.floats("down_bias", experts.down_bias, {shape.experts, shape.hidden}),
      .recipe = experts.recipe,
      .limit = clamps ? experts.limit : std::numeric_limits<float>::infinity(),
      .gate_up_update = arguments.update("gate_up_lora", experts.gate_up_lora, shape.experts,
                                         shape.gate_up_rank, experts.gate_up.shape),
      .down_update = arguments.update("down_lora", experts.down_lora, shape.experts,
                                      shape.down_rank, experts.down.shape)};
}

Slots check_routing(const Arguments& arguments, const Routing& routing, int64_t tokens,
                    int experts) {
  const void* ids =
      arguments.dense("ids", routing.ids, {DType::kInt32, DType::kInt64}, {tokens, kAny});
  const int64_t top_k = routing.ids.shape[1];
  if (top_k < 1 || top_k > kMaxTopK) {
    fail(kOp, "ids must have 1 to ", kMaxTopK, " columns, got ", top_k);
  }
  arguments.at_most("tokens times top-k", tokens * top_k, kMaxSlots);
  return {.ids = ids,
          .weights = arguments.dense("weights", routing.weights,
                                     {DType::kBFloat16, DType::kFloat32}, {tokens, top_k}),
          .ids_are_int64 = routing.ids.dtype == DType::kInt64,
          .weights_are_bf16 = routing.weights.dtype == DType::kBFloat16,
          .tokens = static_cast<int>(tokens),
          .top_k = static_cast<int>(top_k),
          .experts = experts};
}

void* check_saved(const Arguments& arguments, const Tensor& saved, int64_t bytes) {
  void* data = arguments.dense("saved", saved, {DType::kUInt8}, {kAny});
  if (saved.size() < bytes) {
    fail(kOp, "saved must have at least ", bytes, " bytes, got ", saved.size());
  }
  if (!saved.has_aligned_rows()) fail(kOp, "saved must start on a 16-byte boundary");
  return data;
}

ForwardProblem check_inputs(const Experts& experts, const Tensor& x, const Routing& routing,
                            const Tensor& status, const std::optional<Tensor>& saved) {
  const Arguments arguments = arguments_of(experts);
  ForwardProblem problem{};
  problem.block = check_block(arguments, experts);
  const BlockShape& shape = problem.block.shape;
  problem.x = arguments.rows<const Bf16>("x", x, DType::kBFloat16, {kAny, shape.hidden});
  problem.slots = check_routing(arguments, routing, x.shape[0], shape.experts);
  problem.status = arguments.dense<int32_t>("status", status, {DType::kInt32}, {1});
  if (saved) {
    problem.saved =
        check_saved(arguments, *saved, experts_saved_bytes(experts, problem.slots.count()));
  }
  return problem;
}

void run(const Experts& experts, const ForwardProblem& problem, const Context& context) {
  const Arguments arguments = arguments_of(experts);
  const Context resolved =
      arguments.resolve(context, experts_workspace_bytes(experts, problem.slots.count(), false));
  if (problem.slots.tokens > 0) arguments.backend().forward(problem, arguments.device(), resolved);
}

}  // namespace

int64_t experts_workspace_bytes(const Experts& experts, int64_t slots, bool backward) {
  return arguments_of(experts).backend().workspace_bytes(check_sizes(experts, slots), slots,
                                                         backward);
}

int64_t experts_saved_bytes(const Experts& experts, int64_t slots) {
  return arguments_of(experts).backend().saved_bytes(check_sizes(experts, slots), slots);
}

void experts_forward(const Experts& experts, const Tensor& x, const Routing& routing,
                     const Tensor& out, const Tensor& status, const std::optional<Tensor>& saved,
                     const Context& context, const std::optional<Tensor>& addend) {
  const Arguments arguments = arguments_of(experts);
  ForwardProblem problem = check_inputs(experts, x, routing, status, saved);
  const int hidden = problem.block.shape.hidden;
  const Slots& slots = problem.slots;
  if (out.rank == 3) {
    problem.slot_out =
        arguments.rows<float>("out", out, DType::kFloat32, {slots.tokens, slots.top_k, hidden});
  } else {
    problem.out = arguments.rows<Bf16>("out", out, DType::kBFloat16, {slots.tokens, hidden});
  }
  if (addend) {
    if (out.rank == 3) fail(kOp, "an addend joins the sum, which per-slot outputs do not have");
    problem.addend =
        arguments.rows<const Bf16>("addend", *addend, DType::kBFloat16, {slots.tokens, hidden});
  }
  run(experts, problem, context);
}

void experts_save(const Experts& experts, const Tensor& x, const Routing& routing,
                  const Tensor& status, const Tensor& saved, const Context& context) {
  run(experts, check_inputs(experts, x, routing, status, saved), context);
}

void experts_backward(const Experts& experts, const Tensor& grad_out, const Routing& routing,
                      const Tensor& saved, const ExpertsGradients& gradients,
                      const Context& context) {
  const Arguments arguments = arguments_of(experts);
  BackwardProblem problem{};
  problem.block = check_block(arguments, experts);
  const BlockShape& shape = problem.block.shape;
  const int hidden = shape.hidden;
  problem.grad_x = arguments.rows<Bf16>("grad_x", gradients.x, DType::kBFloat16, {kAny, hidden});
  const Slots slots = check_routing(arguments, routing, gradients.x.shape[0], shape.experts);
  problem.slots = slots;
  problem.per_slot = grad_out.rank == 3;
  problem.grad_out = problem.per_slot
                         ? arguments.rows<const Bf16>("grad_out", grad_out, DType::kBFloat16,
                                                      {slots.tokens, slots.top_k, hidden})
                         : arguments.rows<const Bf16>("grad_out", grad_out, DType::kBFloat16,
                                                      {slots.tokens, hidden});
  problem.saved = check_saved(arguments, saved, experts_saved_bytes(experts, slots.count()));
  if (gradients.weights) {
    problem.grad_weights = arguments.dense<float>("grad_weights", *gradients.weights,
                                                  {DType::kFloat32}, {slots.tokens, slots.top_k});
  }
  problem.grad_gate_up = arguments.update("grad_gate_up_lora", gradients.gate_up_lora,
                                          shape.experts, shape.gate_up_rank, experts.gate_up.shape);
  problem.grad_down = arguments.update("grad_down_lora", gradients.down_lora, shape.experts,
                                       shape.down_rank, experts.down.shape);
  const Context resolved =
      arguments.resolve(context, experts_workspace_bytes(experts, slots.count(), true));
  for (Factor* factor : {&problem.grad_gate_up.a, &problem.grad_gate_up.b, &problem.grad_down.a,
                         &problem.grad_down.b}) {
    factor->is_added_to = gradients.adds;
    if (slots.tokens > 0 || factor->rank == 0 || gradients.adds) continue;
    arguments.backend().clear({factor->data, factor->row(shape.experts, 0)}, arguments.device(),
                              resolved);
  }
  if (slots.tokens > 0) arguments.backend().backward(problem, arguments.device(), resolved);
}

}  // namespace mxfour
