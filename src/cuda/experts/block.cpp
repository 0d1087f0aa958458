#include "cuda/experts/block.h"

#include "cuda/experts/combine.h"
#include "cuda/experts/product.h"
#include "cuda/experts/routing_gradient.h"

namespace mxfour::cuda {
namespace {

int padded(int64_t columns) { return static_cast<int>(round_up(columns, tiles::kSide)); }

/// `at_least` leaves room for an array that takes the panel's place once it has been read.
Panel take_panel(Arena& arena, const Schedule& schedule, int columns, int64_t at_least = 0) {
  return {arena.take<uint32_t>(std::max(Panel::size(schedule, columns), at_least)), columns};
}

struct Saved {
  Schedule schedule;
  Panel gate_up;

  Saved(Arena& arena, const BlockShape& shape, int64_t slots)
      : schedule(arena, slots, shape.experts),
        gate_up(take_panel(arena, schedule, 2 * padded(shape.intermediate))) {}
};

struct ForwardWorkspace {
  Schedule schedule;
  Queues* queues;
  Panel x;
  Panel activations;
  Rows<Bf16> slot_out;  // over x

  ForwardWorkspace(Arena& arena, const BlockShape& shape, int64_t slots)
      : schedule(arena, slots, shape.experts),
        queues(arena.take<Queues>(1)),
        x(take_panel(arena, schedule, padded(shape.hidden))),
        activations(take_panel(arena, schedule, padded(shape.intermediate))),
        slot_out{reinterpret_cast<Bf16*>(x.words), shape.hidden} {}
};

struct BackwardWorkspace {
  Queues* queues;
  Panel grad_out;
  Panel grad_gate_up;
  int strips;
  float* partials;
  Rows<float> slot_grad;  // over grad_out

  BackwardWorkspace(Arena& arena, const BlockShape& shape, int64_t slots, const Schedule& schedule)
      : queues(arena.take<Queues>(1)),
        grad_out(take_panel(arena, schedule, padded(shape.hidden), slots * shape.hidden)),
        grad_gate_up(take_panel(arena, schedule, 2 * padded(shape.intermediate))),
        strips(padded(shape.intermediate) / 16),
        partials(arena.take<float>(schedule.max_octets * strips * kOctet)),
        slot_grad{reinterpret_cast<float*>(grad_out.words), shape.hidden} {}
};

struct LinearWorkspace {
  Schedule schedule;
  Queues* queues;
  Panel in;

  LinearWorkspace(Arena& arena, int64_t inputs, int64_t tokens)
      : schedule(arena, tokens, 1),
        queues(arena.take<Queues>(1)),
        in(take_panel(arena, schedule, padded(inputs))) {}
};

Load load_of(const Slots& slots) { return {slots.tokens, slots.count(), slots.experts}; }

template <class E>
void multiply(const Stream& stream, const Slots& slots, const Product& product, const E& epilogue) {
  const tiles::Grid grid = tiles::grid_of(product.weights.shape);
  ProductShape shape{static_cast<int>(E::kBackward ? grid.columns : grid.rows), E::kBackward, false};
  if constexpr (std::is_same_v<E, GateUp>) shape.spans_128_outputs = qdq_block(epilogue.recipe) == 128;
  const Launch launch = plan_product(stream.card(), load_of(slots), shape);
  switch (launch.kernel) {
    case Kernel::kSm90Narrow: return launch_product<Kernel::kSm90Narrow>(stream, launch, product, epilogue);
    case Kernel::kSm90Few: return launch_product<Kernel::kSm90Few>(stream, launch, product, epilogue);
    case Kernel::kSm90Many: return launch_product<Kernel::kSm90Many>(stream, launch, product, epilogue);
    case Kernel::kSm90A: return launch_product<Kernel::kSm90A>(stream, launch, product, epilogue);
    case Kernel::kSm90B: return launch_product<Kernel::kSm90B>(stream, launch, product, epilogue);
    case Kernel::kSm90C: return launch_product<Kernel::kSm90C>(stream, launch, product, epilogue);
    case Kernel::kSm90D: return launch_product<Kernel::kSm90D>(stream, launch, product, epilogue);
    case Kernel::kSm90E: return launch_product<Kernel::kSm90E>(stream, launch, product, epilogue);
    case Kernel::kSm80Few: return launch_product<Kernel::kSm80Few>(stream, launch, product, epilogue);
    case Kernel::kSm80Many: return launch_product<Kernel::kSm80Many>(stream, launch, product, epilogue);
  }
}

}  // namespace

int64_t workspace_bytes(const BlockShape& shape, int64_t slots, bool backward) {
  Arena arena;
  if (backward) {
    Arena elsewhere;
    const BackwardWorkspace workspace(arena, shape, slots, Schedule(elsewhere, slots, shape.experts));
  } else {
    const ForwardWorkspace workspace(arena, shape, slots);
  }
  return arena.used();
}

int64_t saved_bytes(const BlockShape& shape, int64_t slots) {
  Arena arena;
  const Saved saved(arena, shape, slots);
  return arena.used();
}

int64_t linear_workspace_bytes(const MatrixShape& shape, int64_t tokens) {
  Arena arena;
  const LinearWorkspace workspace(arena, std::max(shape.rows, shape.columns), tokens);
  return arena.used();
}

void forward(const ForwardProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const int hidden = block.shape.hidden;
  Arena scratch(context.workspace.data());
  Arena kept(problem.saved);
  const ForwardWorkspace workspace(scratch, block.shape, slots.count());
  const Saved saved(kept, block.shape, slots.count());
  const Schedule& schedule = problem.saved != nullptr ? saved.schedule : workspace.schedule;

  build_schedule(stream, slots, run_octets(stream.card(), load_of(slots)), block.gate_up, schedule, problem.status);
  gather(stream, {schedule, problem.x, hidden, slots.top_k, qdq_block(block.recipe), workspace.x, workspace.queues});
  multiply(stream, slots, {block.gate_up, workspace.x, schedule, &workspace.queues->first},
           GateUp{block.recipe, block.limit, block.gate_up_bias, block.shape.intermediate, workspace.activations, saved.gate_up});

  const Product down{block.down, workspace.activations, schedule, &workspace.queues->second};
  if (problem.out.data == nullptr) {
    multiply(stream, slots, down, Scatter<false>{block.down_bias, false, hidden, {}, problem.slot_out});
    fill_slots(stream, {slots, problem.slot_out, hidden});
  } else {
    multiply(stream, slots, down, Scatter<false>{block.down_bias, rounds_before_bias(block.recipe), hidden, workspace.slot_out, {}});
    combine<Bf16>(stream, {slots, workspace.slot_out, !weighs_activation(block.recipe), hidden, problem.out});
  }
}

void backward(const BackwardProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const int hidden = block.shape.hidden;
  Arena scratch(context.workspace.data());
  Arena kept(problem.saved);
  const Saved saved(kept, block.shape, slots.count());
  const Schedule& schedule = saved.schedule;
  const BackwardWorkspace workspace(scratch, block.shape, slots.count(), schedule);
  const bool needs_partials = problem.grad_weights != nullptr && problem.is_weighted();

  gather(stream, {schedule, problem.grad_out, hidden, problem.per_slot ? 1 : slots.top_k, 0, workspace.grad_out, workspace.queues});
  multiply(stream, slots, {block.down, workspace.grad_out, schedule, &workspace.queues->first},
           GateUpGradient{block.recipe, block.limit, problem.is_weighted(), saved.gate_up, workspace.grad_gate_up,
                          needs_partials ? workspace.partials : nullptr});
  multiply(stream, slots, {block.gate_up, workspace.grad_gate_up, schedule, &workspace.queues->second},
           Scatter<true>{nullptr, false, hidden, {}, workspace.slot_grad});
  if (problem.grad_weights != nullptr) {
    routing_gradient(stream, {slots, schedule, workspace.partials, needs_partials ? workspace.strips : 0,
                              problem.weighs_bias() ? block.down_bias : nullptr, problem.grad_out, hidden, problem.grad_weights});
  }
  combine<float>(stream, {slots, workspace.slot_grad, false, hidden, problem.grad_x});
}

void linear(const LinearProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const Slots slots = Slots::identity(problem.tokens);
  Arena scratch(context.workspace.data());
  const LinearWorkspace workspace(scratch, problem.inputs(), problem.tokens);

  build_schedule(stream, slots, run_octets(stream.card(), load_of(slots)), problem.weight, workspace.schedule, nullptr);
  gather(stream, {workspace.schedule, problem.in, problem.inputs(), 1, 0, workspace.in, workspace.queues});
  const Product product{problem.weight, workspace.in, workspace.schedule, &workspace.queues->first};
  if (problem.backward) {
    multiply(stream, slots, product, Scatter<true>{nullptr, false, problem.outputs(), problem.out, {}});
  } else {
    multiply(stream, slots, product, Scatter<false>{problem.bias, false, problem.outputs(), problem.out, {}});
  }
}

}  // namespace mxfour::cuda
