#include "cuda/experts/block.h"

#include "core/fail.h"
#include "cuda/experts/combine.h"
#include "cuda/experts/direct.h"
#include "cuda/experts/product.h"
#include "cuda/experts/routing_gradient.h"

namespace mxfour::cuda {
namespace {

constexpr int64_t kMaxItems = int64_t{1} << 30;
constexpr int64_t kMaxRelayedSlots = 4096;  // beyond, a Relay is not worth its memory

int padded(int64_t columns) { return static_cast<int>(round_up(columns, tiles::kSide)); }

/// `at_least` leaves room for an array that takes the panel's place once it has been read.
Panel take_panel(Arena& arena, const Schedule& schedule, int columns, int64_t at_least = 0) {
  return {arena.take<uint32_t>(std::max(Panel::size(schedule, columns), at_least)), columns};
}

Panel take_low(Arena& arena, const Schedule& schedule, int rank) {
  return take_panel(arena, schedule, low_rank_columns(rank));
}

/// A panel's memory, put to another use.
Rows<Bf16> as_rows(const Panel& panel) {
  return {reinterpret_cast<Bf16*>(panel.words), panel.columns};
}

Rows<float> as_floats(const Panel& panel) {
  return {reinterpret_cast<float*>(panel.words), panel.columns / 2};
}

/// The rows of both adapters between their factors.
struct LowPanels {
  Panel gate_up;
  Panel down;

  LowPanels(Arena& arena, const Schedule& schedule, const BlockShape& shape)
      : gate_up(take_low(arena, schedule, shape.gate_up_rank)),
        down(take_low(arena, schedule, shape.down_rank)) {}
};

struct Saved {
  Schedule schedule;
  Panel gate_up;
  Panel x;            // if an adapter reads it
  Panel activations;  // likewise
  LowPanels low;

  Saved(Arena& arena, const BlockShape& shape, int64_t slots)
      : schedule(arena, slots, shape.experts),
        gate_up(take_panel(arena, schedule, 2 * padded(shape.intermediate))),
        x(take_panel(arena, schedule, shape.gate_up_rank > 0 ? padded(shape.hidden) : 0)),
        activations(
            take_panel(arena, schedule, shape.down_rank > 0 ? padded(shape.intermediate) : 0)),
        low(arena, schedule, shape) {}
};

struct ForwardWorkspace {
  Schedule schedule;
  Queues* queues;
  int* finished;  // see Relay
  Panel x;
  Panel activations;
  LowPanels low;
  Rows<Bf16> slot_out;  // over x, or after it where a Relay may write while x is being read

  ForwardWorkspace(Arena& arena, const BlockShape& shape, int64_t slots)
      : schedule(arena, slots, shape.experts),
        queues(arena.take<Queues>(1)),
        finished(arena.take<int>(schedule.max_octets)),
        x(take_panel(arena, schedule, padded(shape.hidden), relayed_words(shape, slots))),
        activations(take_panel(arena, schedule, padded(shape.intermediate))),
        low(arena, schedule, shape),
        slot_out(as_rows(x)) {
    if (slots <= kMaxRelayedSlots) slot_out.data += 2 * Panel::size(schedule, x.columns);
  }

  /// For x and slot_out side by side. More slots never need less.
  static int64_t relayed_words(const BlockShape& shape, int64_t slots) {
    slots = std::min(slots, kMaxRelayedSlots);
    return (max_octets(slots, shape.experts) * kOctet + slots) * padded(shape.hidden) / 2;
  }

  /// Has the kernels write what the backward pass needs straight to where it is kept.
  void keep_in(const Saved& saved) {
    schedule = saved.schedule;
    low = saved.low;
    if (saved.x.columns > 0) x = saved.x;
    if (saved.activations.columns > 0) activations = saved.activations;
  }
};

struct BackwardWorkspace {
  Queues* queues;
  Panel grad_out;
  Panel grad_gate_up;
  LowPanels low;
  int strips;
  float* partials;
  Rows<float> slot_grad;  // over grad_out

  BackwardWorkspace(Arena& arena, const BlockShape& shape, int64_t slots, const Schedule& schedule)
      : queues(arena.take<Queues>(1)),
        grad_out(take_panel(arena, schedule, padded(shape.hidden), slots * shape.hidden)),
        grad_gate_up(take_panel(arena, schedule, 2 * padded(shape.intermediate))),
        low(arena, schedule, shape),
        strips(padded(shape.intermediate) / 16),
        partials(arena.take<float>(schedule.max_octets * strips * kOctet)),
        slot_grad{reinterpret_cast<float*>(grad_out.words), shape.hidden} {}
};

struct LinearWorkspace {
  Schedule schedule;
  Queues* queues;
  Panel in;
  Panel low;

  LinearWorkspace(Arena& arena, int64_t inputs, int64_t tokens, int rank)
      : schedule(arena, tokens, 1),
        queues(arena.take<Queues>(1)),
        in(take_panel(arena, schedule, padded(inputs))),
        low(take_low(arena, schedule, rank)) {}
};

Load load_of(const Slots& slots, Recipe recipe = Recipe::kSilu) {
  return {slots.tokens, slots.count(), slots.experts, qdq_block(recipe) == 128};
}

/// `shrinking` is the factor that makes the product's low-rank rows, if it has an update.
template <class E>
void multiply(const Stream& stream, const Load& load, const Product& product,
              const Factor& shrinking, const E& epilogue) {
  const ProductShape shape{product.weights.shape, E::kBackward};
  if (max_items(stream.card(), load, shape) > kMaxItems) {
    fail("experts", "too many tokens for one call with matrices this large");
  }
  const Launch launch = plan_product(stream.card(), load, shape);
  const auto launcher = [&] {
    switch (launch.kernel) {
      case Kernel::kSm90Narrow: return launch_product<Kernel::kSm90Narrow>;
      case Kernel::kSm90Few: return launch_product<Kernel::kSm90Few>;
      case Kernel::kSm90Mid: return launch_product<Kernel::kSm90Mid>;
      case Kernel::kSm90Many: return launch_product<Kernel::kSm90Many>;
      case Kernel::kSm80Narrow: return launch_product<Kernel::kSm80Narrow>;
      case Kernel::kSm80Few: return launch_product<Kernel::kSm80Few>;
      case Kernel::kSm90Some: return launch_product<Kernel::kSm90Some>;
      default: return launch_product<Kernel::kSm80Many>;
    }
  }();
  if (shrinking.rank > 0) shrink(stream, {product.schedule, product.in, shrinking, product.low});
  launcher(stream, launch, product, epilogue);
}

}  // namespace

int64_t workspace_bytes(const BlockShape& shape, int64_t slots, bool backward) {
  Arena arena;
  if (backward) {
    Arena elsewhere;
    const BackwardWorkspace workspace(arena, shape, slots,
                                      Schedule(elsewhere, slots, shape.experts));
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

int64_t linear_workspace_bytes(const MatrixShape& shape, int64_t tokens, int rank) {
  Arena arena;
  const LinearWorkspace workspace(arena, std::max(shape.rows, shape.columns), tokens, rank);
  return arena.used();
}

void forward(const ForwardProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const Load load = load_of(slots, block.recipe);
  const int hidden = block.shape.hidden;
  Arena scratch(context.workspace.data());
  Arena kept(problem.saved);
  ForwardWorkspace workspace(scratch, block.shape, slots.count());
  if (problem.saved == nullptr && problem.out.data != nullptr &&
      goes_directly(load, block.down.shape)) {
    return forward_directly(stream, problem,
                            {as_rows(workspace.x), as_rows(workspace.activations),
                             as_floats(workspace.low.gate_up), as_floats(workspace.low.down)});
  }
  const Saved saved(kept, block.shape, slots.count());
  if (problem.saved != nullptr) workspace.keep_in(saved);
  const Schedule& schedule = workspace.schedule;

  build_schedule(stream, slots, run_octets(stream.card(), load), schedule, problem.status);
  if (problem.saved != nullptr && block.shape.is_adapted()) order_rows(stream, slots, schedule);
  Relay relay;
  if (stream.overlaps() && slots.count() <= kMaxRelayedSlots && block.shape.down_rank == 0)
    relay = {workspace.finished, items_of_run(stream.card(), load, {block.gate_up.shape, false})};
  gather(stream, {schedule, problem.x, hidden, slots.top_k, qdq_block(block.recipe), workspace.x,
                  workspace.queues, relay.finished});
  multiply(stream, load,
           {block.gate_up, workspace.x, schedule, &workspace.queues->first, workspace.low.gate_up,
            block.gate_up_update.b, relay},
           block.gate_up_update.a,
           GateUp{block.recipe, block.limit, block.gate_up_bias, block.shape.intermediate,
                  workspace.activations, saved.gate_up});

  const Product down{block.down,         workspace.activations, schedule, &workspace.queues->second,
                     workspace.low.down, block.down_update.b,   relay};
  if (problem.only_saves()) {
    if (const Factor& a = block.down_update.a; a.rank > 0)
      shrink(stream, {schedule, down.in, a, down.low});
  } else if (problem.out.data == nullptr) {
    multiply(stream, load, down, block.down_update.a,
             Scatter<false>{block.down_bias, false, hidden, {}, problem.slot_out});
    fill_slots(stream, {slots, problem.slot_out, hidden});
  } else {
    multiply(
        stream, load, down, block.down_update.a,
        Scatter<false>{
            block.down_bias, rounds_before_bias(block.recipe), hidden, workspace.slot_out, {}});
    combine<Bf16>(stream, {slots, workspace.slot_out, !weighs_activation(block.recipe), hidden,
                           problem.out, problem.addend});
  }
}

void backward(const BackwardProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const Load load = load_of(slots, block.recipe);
  const int hidden = block.shape.hidden;
  Arena scratch(context.workspace.data());
  Arena kept(problem.saved);
  const Saved saved(kept, block.shape, slots.count());
  const Schedule& schedule = saved.schedule;
  const BackwardWorkspace workspace(scratch, block.shape, slots.count(), schedule);
  const bool needs_partials = problem.grad_weights != nullptr && problem.is_weighted();
  const auto gradient = [&](const Panel& low, const Panel& wide, bool weighted, const Factor& out) {
    if (out.rank > 0) factor_gradient(stream, {schedule, slots.experts, low, wide, weighted, out});
  };

  gather(stream, {schedule, problem.grad_out, hidden, problem.per_slot ? 1 : slots.top_k, 0,
                  workspace.grad_out, workspace.queues});
  multiply(stream, load,
           {block.down, workspace.grad_out, schedule, &workspace.queues->first, workspace.low.down,
            block.down_update.a},
           block.down_update.b,
           GateUpGradient{block.recipe, block.limit, problem.is_weighted(), saved.gate_up,
                          workspace.grad_gate_up, needs_partials ? workspace.partials : nullptr});
  gradient(workspace.low.down, saved.activations, problem.weighs_output(), problem.grad_down.a);
  gradient(saved.low.down, workspace.grad_out, problem.weighs_output(), problem.grad_down.b);

  multiply(stream, load,
           {block.gate_up, workspace.grad_gate_up, schedule, &workspace.queues->second,
            workspace.low.gate_up, block.gate_up_update.a},
           block.gate_up_update.b, Scatter<true>{nullptr, false, hidden, {}, workspace.slot_grad});
  gradient(workspace.low.gate_up, saved.x, false, problem.grad_gate_up.a);
  gradient(saved.low.gate_up, workspace.grad_gate_up, false, problem.grad_gate_up.b);

  if (problem.grad_weights != nullptr) {
    routing_gradient(stream,
                     {slots, schedule, workspace.partials, needs_partials ? workspace.strips : 0,
                      problem.weighs_bias() ? block.down_bias : nullptr, problem.grad_out, hidden,
                      problem.grad_weights});
  }
  combine<float>(stream, {slots, workspace.slot_grad, false, hidden, problem.grad_x});
}

void linear(const LinearProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const Slots slots = Slots::identity(problem.tokens);
  const Load load = load_of(slots);
  Arena scratch(context.workspace.data());
  const LinearWorkspace workspace(scratch, problem.inputs(), problem.tokens, problem.update.rank());

  build_schedule(stream, slots, run_octets(stream.card(), load), workspace.schedule, nullptr);
  gather(stream,
         {workspace.schedule, problem.in, problem.inputs(), 1, 0, workspace.in, workspace.queues});
  const Product product{problem.weight,           workspace.in,  workspace.schedule,
                        &workspace.queues->first, workspace.low, problem.expanding()};
  if (problem.backward) {
    multiply(stream, load, product, problem.shrinking(),
             Scatter<true>{nullptr, false, problem.outputs(), problem.out, {}});
  } else {
    multiply(stream, load, product, problem.shrinking(),
             Scatter<false>{problem.bias, false, problem.outputs(), problem.out, {}});
  }
}

}  // namespace mxfour::cuda
