#include "cpu/block.h"

#include "core/arena.h"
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

/// The block's stages in either direction, a row a slot.
struct Workspace {
  Rows<float> ends;  // the input, and later the output
  Rows<float> middle;
  Rows<float> partials;  // of the routing weights' gradient, one for each piece

  Workspace(Arena& arena, const BlockShape& shape, int64_t slots, bool backward)
      : ends(take_rows(arena, slots, shape.hidden)),
        middle(take_rows(arena, slots, int64_t{backward ? 2 : 1} * shape.intermediate)),
        partials(take_rows(arena, backward ? slots : 0, ceil_div(shape.intermediate, kOutputs))) {}
};

/// Gate and up, interleaved.
Rows<Bf16> saved_rows(void* saved, const BlockShape& shape) {
  return {static_cast<Bf16*>(saved), int64_t{2} * shape.intermediate};
}

float bias_at(const float* bias, const Piece& piece, int64_t outputs, int i) {
  return bias == nullptr ? 0 : bias[piece.expert * outputs + piece.first + i];
}

void widen(Rows<const Bf16> in, int rows, int columns, Rows<float> out, const Threads& threads) {
  parallel_for(threads, rows, [&](int64_t row) {
    for (int i = 0; i < columns; ++i) out[row][i] = to_float(in[row][i]);
  });
}

/// Quantises `values` in place if the recipe does, and makes them part of an operand.
void to_operand(const Multiplier& multiplier, Recipe recipe, Bf16* values, int first, int count,
                float* operand) {
  if (qdq_block(recipe) != 0) qdq_row(values, count, qdq_block(recipe), values);
  multiplier.arrange(values, first, count, operand);
}

void activate_piece(const ForwardProblem& problem, const Piece& piece, Bf16* out) {
  const Block& block = problem.block;
  Bf16 local[kOutputs];
  Bf16* gate_up = problem.saved == nullptr
                      ? local
                      : saved_rows(problem.saved, block.shape)[piece.slot] + piece.first;
  for (int i = 0; i < piece.count; ++i) {
    const float bias = bias_at(block.gate_up_bias, piece, block.gate_up.shape.rows, i);
    gate_up[i] = to_bf16(add_bias(piece.sums[i], bias, rounds_before_bias(block.recipe)));
  }
  const float weight = problem.slots.weight(piece.slot);
  for (int i = 0; i + 1 < piece.count; i += 2) {
    out[i / 2] = to_bf16(activate(block.recipe, to_float(gate_up[i]), to_float(gate_up[i + 1]),
                                  block.limit, weight));
  }
}

/// Sums each token's local slots in FP32, by ascending expert. An invalid id makes the row NaN.
void combine(const Slots& slots, Rows<float> parts, bool weighted, int columns, Rows<Bf16> out,
             const Threads& threads) {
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
    for (int i = 0; i < columns; ++i) out[token][i] = to_bf16(sums[i]);
  });
}

/// Turns the activation's gradient into those of gate and up. Returns activation . gradient.
float differentiate_piece(const BackwardProblem& problem, const Piece& piece, float* out) {
  const Block& block = problem.block;
  const Bf16* gate_up = saved_rows(problem.saved, block.shape)[piece.slot];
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
  return slots * saved_rows(nullptr, shape).stride * int64_t{sizeof(Bf16)};
}

int64_t linear_workspace_bytes(const MatrixShape& shape, int64_t tokens) {
  Arena arena;
  take_rows(arena, tokens, std::max(shape.rows, shape.columns));
  return arena.used();
}

void forward(const ForwardProblem& problem, Device /*device*/, const Context& context) {
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const int hidden = block.shape.hidden;
  Arena arena(context.workspace.data());
  const Workspace workspace(arena, block.shape, slots.count(), false);
  const Multiplier multiplier(slots, problem.status, context);

  parallel_for(context.threads, slots.tokens, [&](int64_t token) {
    std::vector<Bf16> row(problem.x[token], problem.x[token] + hidden);
    to_operand(multiplier, block.recipe, row.data(), 0, hidden, workspace.ends[token]);
  });

  multiplier.forward(
      block.gate_up, [&](int slot) { return workspace.ends[slot / slots.top_k]; },
      [&](const Piece& piece) {
        Bf16 activations[kOutputs / 2];
        activate_piece(problem, piece, activations);
        to_operand(multiplier, block.recipe, activations, piece.first / 2, piece.count / 2,
                   workspace.middle[piece.slot]);
      });

  const bool per_slot = problem.out.data == nullptr;
  const Rows<float> slot_out = per_slot ? problem.slot_out : workspace.ends;
  const bool round_first = !per_slot && rounds_before_bias(block.recipe);
  multiplier.forward(
      block.down, [&](int slot) { return workspace.middle[slot]; },
      [&](const Piece& piece) {
        for (int i = 0; i < piece.count; ++i) {
          const float value =
              add_bias(piece.sums[i], bias_at(block.down_bias, piece, hidden, i), round_first);
          slot_out[piece.slot][piece.first + i] = per_slot ? value : round_bf16(value);
        }
      });

  if (!per_slot) {
    return combine(slots, slot_out, !weighs_activation(block.recipe), hidden, problem.out,
                   context.threads);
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
  const Multiplier multiplier(slots, nullptr, context);
  const int slots_per_row = problem.per_slot ? 1 : slots.top_k;

  widen(problem.grad_out, slots.count() / slots_per_row, block.shape.hidden, workspace.ends,
        context.threads);
  multiplier.backward(
      block.down, [&](int slot) { return workspace.ends[slot / slots_per_row]; },
      [&](const Piece& piece) {
        workspace.partials[piece.slot][piece.first / kOutputs] =
            differentiate_piece(problem, piece, workspace.middle[piece.slot]);
      });
  multiplier.backward(
      block.gate_up, [&](int slot) { return workspace.middle[slot]; },
      [&](const Piece& piece) {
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
  const Rows<float> in = take_rows(arena, problem.tokens, problem.inputs());
  const Multiplier multiplier(Slots::identity(problem.tokens), nullptr, context);
  const auto row_of = [&](int token) { return in[token]; };
  const auto finish = [&](const Piece& piece) {
    for (int i = 0; i < piece.count; ++i) {
      problem.out[piece.slot][piece.first + i] =
          to_bf16(piece.sums[i] + bias_at(problem.bias, piece, 0, i));
    }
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
