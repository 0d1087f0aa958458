// Checked arguments, as the ops hand them to a backend.
#pragma once

#include <cstdint>

#include "format/arithmetic.h"
#include "format/bf16.h"
#include "mxfour/recipe.h"
#include "mxfour/weights.h"

namespace mxfour {

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): an arena that only measures gives null
  MXFOUR_INLINE T* operator[](int64_t row) const { return data + row * stride; }
};

struct Matrices {
  const uint8_t* data;
  int64_t stride;  // bytes from one expert to the next
  MatrixShape shape;
};

/// One factor of a low-rank update, or its gradient: FP32 [experts][rank][side].
struct Factor {
  float* data;
  int rank;  // 0 if there is no update
  int side;
  bool gated;                // gate and up alternate along the side
  bool is_added_to = false;  // as a gradient

  [[nodiscard]] MXFOUR_INLINE float* row(int expert, int index) const {
    return data + (int64_t{expert} * rank + index) * side;
  }
};

/// A product takes its input down through one factor and up through the other: `a` and then `b`
/// in the forward pass, and the other way round in the backward pass.
struct Update {
  Factor a;
  Factor b;

  [[nodiscard]] int rank() const { return a.rank; }
};

/// The routing table. Slot s belongs to token s / top_k.
struct Slots {
  static constexpr int kInvalid = -1;

  const void* ids;      // null: every slot goes to expert 0
  const void* weights;  // null: every weight is 1
  bool ids_are_int64;
  bool weights_are_bf16;
  int tokens;
  int top_k;
  int experts;

  [[nodiscard]] MXFOUR_INLINE int count() const { return tokens * top_k; }

  /// The experts of slots first, first + step, ...: each an index, `experts` for another rank's, or
  /// kInvalid. Slots past the end repeat the last. The type is settled first, so the loads overlap.
  template <int kCount>
  MXFOUR_INLINE void load_experts(int first, int step, int (&out)[kCount]) const {
    const auto load = [&](const auto* typed) {
      for (int i = 0; i < kCount; ++i) {
        const int64_t id = typed[first + i * step < count() ? first + i * step : count() - 1];
        out[i] = id < 0 || id > experts ? kInvalid : static_cast<int>(id);
      }
    };
    if (ids == nullptr) {
      for (int& expert : out) expert = 0;
    } else if (ids_are_int64) {
      load(static_cast<const int64_t*>(ids));
    } else {
      load(static_cast<const int32_t*>(ids));
    }
  }

  [[nodiscard]] MXFOUR_INLINE int expert(int slot) const {
    int one[1];
    load_experts(slot, 0, one);
    return one[0];
  }

  [[nodiscard]] MXFOUR_INLINE bool is_local(int expert) const {
    return expert != kInvalid && expert != experts;
  }

  /// What stands in for the results of a slot that is not local.
  [[nodiscard]] MXFOUR_INLINE static float filler(int expert) {
    return expert == kInvalid ? quiet_nan() : 0;
  }

  [[nodiscard]] MXFOUR_INLINE float weight(int slot) const {
    if (weights == nullptr) return 1;
    return weights_are_bf16 ? to_float(static_cast<const Bf16*>(weights)[slot])
                            : static_cast<const float*>(weights)[slot];
  }

  /// Where a slot stands in its token's sum: by ascending expert, then by slot.
  [[nodiscard]] MXFOUR_INLINE int rank(int slot) const {
    const int first = slot - slot % top_k;
    const int own = expert(slot);
    int before = 0;
    for (int other = first; other < first + top_k; ++other) {
      before += expert(other) < own || (expert(other) == own && other < slot) ? 1 : 0;
    }
    return before;
  }

  /// `tokens` rows that all go to a single matrix.
  static Slots identity(int tokens) { return {nullptr, nullptr, false, false, tokens, 1, 1}; }
};

struct BlockShape {
  int experts;
  int hidden;
  int intermediate;
  int gate_up_rank;
  int down_rank;

  [[nodiscard]] bool is_adapted() const { return gate_up_rank + down_rank > 0; }
};

struct Block {
  BlockShape shape;
  Matrices gate_up;
  Matrices down;
  const float* gate_up_bias;  // or null
  const float* down_bias;     // or null
  Recipe recipe;
  float limit;
  Update gate_up_update;
  Update down_update;
};

struct ForwardProblem {
  Block block;
  Slots slots;
  Rows<const Bf16> x;
  Rows<const Bf16> addend;  // a row a token, or null
  Rows<Bf16> out;           // likewise
  Rows<float> slot_out;     // a row a slot, where `out` is null
  int32_t* status;
  void* saved;  // or null

  [[nodiscard]] bool only_saves() const { return out.data == nullptr && slot_out.data == nullptr; }
};

struct BackwardProblem {
  Block block;
  Slots slots;
  Rows<const Bf16> grad_out;
  bool per_slot;  // grad_out has a row a slot
  void* saved;
  Rows<Bf16> grad_x;
  float* grad_weights;  // or null
  Update grad_gate_up;  // of rank 0 if not wanted
  Update grad_down;

  /// Whether the routing weights took part in the forward pass.
  [[nodiscard]] bool is_weighted() const { return !per_slot || weighs_activation(block.recipe); }

  /// Whether they did so after the down projection.
  [[nodiscard]] bool weighs_output() const { return !per_slot && !weighs_activation(block.recipe); }

  [[nodiscard]] bool weighs_bias() const { return weighs_output() && block.down_bias != nullptr; }
};

struct LinearProblem {
  Matrices weight;
  bool backward;
  int tokens;
  Rows<const Bf16> in;
  const float* bias;  // or null
  Rows<Bf16> out;
  Update update;

  [[nodiscard]] const Factor& shrinking() const { return backward ? update.b : update.a; }
  [[nodiscard]] const Factor& expanding() const { return backward ? update.a : update.b; }
  [[nodiscard]] int inputs() const {
    return static_cast<int>(backward ? weight.shape.rows : weight.shape.columns);
  }
  [[nodiscard]] int outputs() const {
    return static_cast<int>(backward ? weight.shape.columns : weight.shape.rows);
  }
};

struct QdqProblem {
  Rows<const Bf16> in;
  Rows<Bf16> out;
  int64_t rows;
  int columns;
  int block;
};

}  // namespace mxfour
