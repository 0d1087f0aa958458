#include "cpu/block.h"

#include "core/arena.h"
#include "cpu/low_rank.h"
#include "cpu/multiplier.h"
#include "cpu/qdq.h"

namespace mxfour::cpu {
namespace {

using Piece = Multiplier::Piece;
constexpr int kOutputs = Multiplier::kOutputs;

/// Rows are a cache line longer than they need be, so that power-of-two sizes do not share a set.
Rows<float> take_rows(Arena& arena, int64_t rows, int64_t columns) {
  return {arena.take<float>(rows * (columns + 16)), columns + 16};
}

/// An adapter's input, and that input through its first factor. Empty without an adapter.
struct Trace {
  Rows<float> wide;
  Rows<float> low;

  Trace(Arena& arena, int64_t slots, int columns, int rank)
      : wide(take_rows(arena, rank > 0 ? slots : 0, columns)),
        low(take_rows(arena, rank > 0 ? slots : 0, rank)) {}
};

struct Traces {
  Trace gate_up;  // `wide` has a row a token
  Trace down;

  Traces(Arena& arena, const BlockShape& shape, int64_t slots)
      : gate_up(arena, slots, shape.hidden, shape.gate_up_rank),
        down(arena, slots, shape.intermediate, shape.down_rank) {}
};

struct Saved {
  Rows<Bf16> gate_up;  // interleaved
  Traces traces;

  Saved(Arena& arena, const BlockShape& shape, int64_t slots)
      : gate_up{arena.take<Bf16>(slots * 2 * shape.intermediate), int64_t{2} * shape.intermediate},
        traces(arena, shape, slots) {}
};

/// The block's stages in either direction, a row a slot.
struct Workspace {
  Rows<float> ends;  // the input, and later the output
  Rows<float> middle;
  Rows<float> partials;  // of the routing weights' gradient, one for each piece
  Traces traces;         // the backward pass uses `low` for its own direction

  Workspace(Arena& arena, const BlockShape& shape, int64_t slots, bool backward)
      : ends(take_rows(arena, slots, shape.hidden)),
        middle(take_rows(arena, slots, int64_t{backward ? 2 : 1} * shape.intermediate)),
        partials(take_rows(arena, backward ? slots : 0, ceil_div(shape.intermediate, kOutputs))),
        traces(arena, shape, slots) {}
};

struct LinearWorkspace {
  Rows<float> in;
  Trace trace;

  LinearWorkspace(Arena& arena, int64_t tokens, int64_t inputs, int rank)
      : in(take_rows(arena, tokens, inputs)),
        trace(arena, tokens, static_cast<int>(inputs), rank) {}
};

void add_biases(const float* biases, const Piece& piece, int64_t outputs, bool round_first) {
  const std::span<float> sums(piece.sums, piece.count);
  if (round_first) {
    for (float& sum : sums) sum = round_bf16(sum);
  }
  if (biases == nullptr) return;
  const float* bias = biases + piece.expert * outputs + piece.first;
  for (float& sum : sums) sum += *bias++;
}

void widen(const Bf16* in, int columns, float* out) {
  for (int i = 0; i < columns; ++i) out[i] = to_float(in[i]);
}

void widen(Rows<const Bf16> in, int rows, int columns, Rows<float> out, const Threads& threads) {
  parallel_for(threads, rows, [&](int64_t row) { widen(in[row], columns, out[row]); });
}

/// Quantises `values` in place if the recipe does, and makes them part of an operand.
void to_operand(const Multiplier& multiplier, Recipe recipe, Bf16* values, int first, int count,
                float* operand) {
  if (qdq_block(recipe) != 0) qdq_row(values, count, qdq_block(recipe), values);
  multiplier.arrange(values, first, count, operand);
}

void activate_piece(const ForwardProblem& problem, Rows<Bf16> saved, const Piece& piece,
                    Bf16* out) {
  const Block& block = problem.block;
  Bf16 local[kOutputs];
  Bf16* gate_up = saved.data == nullptr ? local : saved[piece.slot] + piece.first;
  add_biases(block.gate_up_bias, piece, block.gate_up.shape.rows, rounds_before_bias(block.recipe));
  std::transform(piece.sums, piece.sums + piece.count, gate_up,
                 [](float sum) { return to_bf16(sum); });
  const float weight = problem.slots.weight(piece.slot);
  const float limit = block.limit;
  const auto with = [&]<Recipe kRecipe>() {  // without a branch, the compiler vectorises it
    for (int64_t i = 0; i < piece.count / 2; ++i)
      out[i] = to_bf16(
          activate(kRecipe, to_float(gate_up[2 * i]), to_float(gate_up[2 * i + 1]), limit, weight));
  };
  if (block.recipe == Recipe::kGptOss) return with.operator()<Recipe::kGptOss>();
  is_deepseek(block.recipe) ? with.operator()<Recipe::kDeepSeekV4>()
                            : with.operator()<Recipe::kSilu>();
}

/// Sums each token's local slots in FP32, by ascending expert. An invalid id makes the row NaN.
void combine(const Slots& slots, Rows<float> parts, bool weighted, int columns, Rows<Bf16> out,
             const Threads& threads, Rows<const Bf16> addend = {}) {
  parallel_for(threads, slots.tokens, [&](int64_t token) {
    std::vector<int> order(slots.top_k);
    const int first = static_cast<int>(token) * slots.top_k;
    for (int slot = first; slot < first + slots.top_k; ++slot) order[slots.rank(slot)] = slot;
    std::vector<float> sums(columns);
    for (const int slot : order) {
      const int expert = slots.expert(slot);
      if (!slots.is_local(expert)) std::fill_n(parts[slot], columns, Slots::filler(expert));
      const float weight = weighted && slots.is_local(expert) ? slots.weight(slot) : 1;
      for (int i = 0; i < columns; ++i) sums[i] += weight * parts[slot][i];
    }
    for (int i = 0; addend.data != nullptr && i < columns; ++i)
      sums[i] += to_float(addend[token][i]);
    for (int i = 0; i < columns; ++i) out[token][i] = to_bf16(sums[i]);
  });
}

/// Turns the activation's gradient into those of gate and up. Returns activation . gradient.
float differentiate_piece(const BackwardProblem& problem, const Bf16* gate_up, const Piece& piece,
                          float* out) {
  const Block& block = problem.block;
  const float weight = problem.is_weighted() ? problem.slots.weight(piece.slot) : 1;
  float dot = 0;
  for (int i = 0; i < piece.count; ++i) {
    const int at = 2 * (piece.first + i);
    const Slopes slopes =
        differentiate(block.recipe, to_float(gate_up[at]), to_float(gate_up[at + 1]), block.limit);
    dot += piece.sums[i] * slopes.value;
    out[at] = weight * piece.sums[i] * slopes.gate;
    out[at + 1] = weight * piece.sums[i] * slopes.up;
  }
  return dot;
}

float routing_gradient(const BackwardProblem& problem, int slot, const float* partials) {
  const BlockShape& shape = problem.block.shape;
  const int expert = problem.slots.expert(slot);
  if (!problem.slots.is_local(expert)) return Slots::filler(expert);
  if (!problem.is_weighted()) return 0;
  float sum = 0;
  for (int i = 0; i < ceil_div(shape.intermediate, kOutputs); ++i) sum += partials[i];
  if (!problem.weighs_bias()) return sum;
  const Bf16* grad = problem.grad_out[slot / problem.slots.top_k];
  const float* bias = problem.block.down_bias + int64_t{expert} * shape.hidden;
  for (int i = 0; i < shape.hidden; ++i) sum += to_float(grad[i]) * bias[i];
  return sum;
}

}  // namespace

int64_t workspace_bytes(const BlockShape& shape, int64_t slots, bool backward) {
  Arena arena;
  const Workspace workspace(arena, shape, slots, backward);
  return arena.used();
}

int64_t saved_bytes(const BlockShape& shape, int64_t slots) {
  Arena arena;
  const Saved saved(arena, shape, slots);
  return arena.used();
}

int64_t linear_workspace_bytes(const MatrixShape& shape, int64_t tokens, int rank) {
  Arena arena;
  const LinearWorkspace workspace(arena, tokens, std::max(shape.rows, shape.columns), rank);
  return arena.used();
}

void forward(const ForwardProblem& problem, Device /*device*/, const Context& context) {
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const int hidden = block.shape.hidden;
  Arena arena(context.workspace.data());
  const Workspace workspace(arena, block.shape, slots.count(), false);
  Arena kept(problem.saved);
  const Saved saved(kept, block.shape, slots.count());
  const Traces& traces = problem.saved != nullptr ? saved.traces : workspace.traces;
  const Multiplier multiplier(slots, problem.status, context);
  const LowRank low_rank(multiplier, slots, context.threads);

  parallel_for(context.threads, slots.tokens, [&](int64_t token) {
    std::vector<Bf16> row(problem.x[token], problem.x[token] + hidden);
    to_operand(multiplier, block.recipe, row.data(), 0, hidden, workspace.ends[token]);
    if (block.shape.gate_up_rank > 0) widen(row.data(), hidden, traces.gate_up.wide[token]);
  });

  low_rank.shrink({traces.gate_up.wide, slots.top_k}, block.gate_up_update.a, traces.gate_up.low);
  multiplier.forward(
      block.gate_up, [&](int slot) { return workspace.ends[slot / slots.top_k]; },
      [&](const Piece& piece) {
        Bf16 activations[kOutputs / 2];
        low_rank.expand(traces.gate_up.low, block.gate_up_update.b, piece);
        activate_piece(problem, saved.gate_up, piece, activations);
        to_operand(multiplier, block.recipe, activations, piece.first / 2, piece.count / 2,
                   workspace.middle[piece.slot]);
        if (block.shape.down_rank > 0) {
          widen(activations, piece.count / 2, traces.down.wide[piece.slot] + piece.first / 2);
        }
      });

  const bool per_slot = problem.out.data == nullptr;
  const Rows<float> slot_out = per_slot ? problem.slot_out : workspace.ends;
  const bool round_first = !per_slot && rounds_before_bias(block.recipe);
  low_rank.shrink({traces.down.wide}, block.down_update.a, traces.down.low);
  if (problem.only_saves()) return;
  multiplier.forward(
      block.down, [&](int slot) { return workspace.middle[slot]; },
      [&](const Piece& piece) {
        low_rank.expand(traces.down.low, block.down_update.b, piece);
        add_biases(block.down_bias, piece, hidden, round_first);
        float* out = slot_out[piece.slot] + piece.first;
        if (per_slot) return std::copy_n(piece.sums, piece.count, out);
        return std::transform(piece.sums, piece.sums + piece.count, out,
                              [](float sum) { return round_bf16(sum); });
      });

  if (!per_slot) {
    return combine(slots, slot_out, !weighs_activation(block.recipe), hidden, problem.out,
                   context.threads, problem.addend);
  }
  for (int slot = 0; slot < slots.count(); ++slot) {
    const int expert = slots.expert(slot);
    if (!slots.is_local(expert)) std::fill_n(slot_out[slot], hidden, Slots::filler(expert));
  }
}

void backward(const BackwardProblem& problem, Device /*device*/, const Context& context) {
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  Arena arena(context.workspace.data());
  const Workspace workspace(arena, block.shape, slots.count(), true);
  Arena kept(problem.saved);
  const Saved saved(kept, block.shape, slots.count());
  const Traces& forward = saved.traces;
  const Traces& back = workspace.traces;
  const Multiplier multiplier(slots, nullptr, context);
  const LowRank low_rank(multiplier, slots, context.threads);
  const SlotRows grad_out{workspace.ends, problem.per_slot ? 1 : slots.top_k};

  widen(problem.grad_out, slots.count() / grad_out.slots_per_row, block.shape.hidden,
        workspace.ends, context.threads);
  low_rank.shrink(grad_out, block.down_update.b, back.down.low);
  low_rank.gradient(back.down.low, {forward.down.wide}, problem.weighs_output(),
                    problem.grad_down.a);
  low_rank.gradient(forward.down.low, grad_out, problem.weighs_output(), problem.grad_down.b);
  multiplier.backward(
      block.down, [&](int slot) { return grad_out[slot]; },
      [&](const Piece& piece) {
        low_rank.expand(back.down.low, block.down_update.a, piece);
        workspace.partials[piece.slot][piece.first / kOutputs] = differentiate_piece(
            problem, saved.gate_up[piece.slot], piece, workspace.middle[piece.slot]);
      });

  low_rank.shrink({workspace.middle}, block.gate_up_update.b, back.gate_up.low);
  low_rank.gradient(back.gate_up.low, {forward.gate_up.wide, slots.top_k}, false,
                    problem.grad_gate_up.a);
  low_rank.gradient(forward.gate_up.low, {workspace.middle}, false, problem.grad_gate_up.b);
  multiplier.backward(
      block.gate_up, [&](int slot) { return workspace.middle[slot]; },
      [&](const Piece& piece) {
        low_rank.expand(back.gate_up.low, block.gate_up_update.a, piece);
        std::copy_n(piece.sums, piece.count, workspace.ends[piece.slot] + piece.first);
      });

  if (problem.grad_weights != nullptr) {
    parallel_for(context.threads, slots.count(), [&](int64_t slot) {
      problem.grad_weights[slot] =
          routing_gradient(problem, static_cast<int>(slot), workspace.partials[slot]);
    });
  }
  combine(slots, workspace.ends, false, block.shape.hidden, problem.grad_x, context.threads);
}

void linear(const LinearProblem& problem, Device /*device*/, const Context& context) {
  Arena arena(context.workspace.data());
  const LinearWorkspace workspace(arena, problem.tokens, problem.inputs(), problem.update.rank());
  const Rows<float> in = workspace.in;
  const Slots slots = Slots::identity(problem.tokens);
  const Multiplier multiplier(slots, nullptr, context);
  const LowRank low_rank(multiplier, slots, context.threads);
  if (problem.update.rank() > 0) {
    widen(problem.in, problem.tokens, problem.inputs(), workspace.trace.wide, context.threads);
    low_rank.shrink({workspace.trace.wide}, problem.shrinking(), workspace.trace.low);
  }
  const auto row_of = [&](int token) { return in[token]; };
  const auto finish = [&](const Piece& piece) {
    low_rank.expand(workspace.trace.low, problem.expanding(), piece);
    add_biases(problem.bias, piece, 0, false);
    for (int i = 0; i < piece.count; ++i)
      problem.out[piece.slot][piece.first + i] = to_bf16(piece.sums[i]);
  };
  if (problem.backward) {
    widen(problem.in, problem.tokens, problem.inputs(), in, context.threads);
    multiplier.backward(problem.weight, row_of, finish);
  } else {
    parallel_for(context.threads, problem.tokens, [&](int64_t token) {
      multiplier.arrange(problem.in[token], 0, problem.inputs(), in[token]);
    });
    multiplier.forward(problem.weight, row_of, finish);
  }
}

}  // namespace mxfour::cpu
