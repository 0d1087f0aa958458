// Checked arguments of the norm, the rotation and the router, with what the backends share of them.
#pragma once

#include <cmath>

#include "format/bf16.h"
#include "mxfour/rows.h"

namespace mxfour {

/// Calls visit(a float or a Bf16).
template <class Visit>
void with_type(bool is_f32, const Visit& visit) {
  is_f32 ? visit(float{}) : visit(Bf16{});
}

MXFOUR_INLINE float inverse_rms(float squares, int count, float eps) {
  return 1 / sqrtf(squares / count + eps);
}

/// What follows the division in an RMSNorm.
struct Gain {
  const void* data = nullptr;
  bool is_bf16 = false;
  bool rounds_first = false;

  [[nodiscard]] MXFOUR_INLINE float operator[](int i) const {
    if (data == nullptr) return 1;
    return is_bf16 ? to_float(static_cast<const Bf16*>(data)[i])
                   : static_cast<const float*>(data)[i];
  }

  [[nodiscard]] MXFOUR_INLINE float apply(float gain, float normalised) const {
    return gain * (rounds_first ? round_bf16(normalised) : normalised);
  }
};

struct NormProblem {
  int rows;
  int columns;
  bool is_f32;
  float eps;
  float branch_scale;
  Gain gain;
  void* x;
  const void* branch;                   // or null
  void* sum;                            // of the two, which may be x
  const void* grad_out;                 // null in the forward pass
  void* out;                            // in the backward pass, the gradient of x
  const void* more_grad_out = nullptr;  // to add to grad_out
  const void* residual = nullptr;       // to add to the gradient of x, in whose place it may be
};

struct RopeProblem {
  int tokens;
  int heads;
  int size;
  int pairs;
  bool is_f32;
  bool halves;
  bool inverse;
  float amplitude;
  const int64_t* positions;
  const float* frequencies;
  const void* x;
  void* out;

  struct Turn {
    float cos;
    float sin;
  };

  [[nodiscard]] MXFOUR_INLINE Turn turn(int64_t token, int pair) const {
    const float angle = static_cast<float>(positions[token]) * frequencies[pair];
    return {amplitude * cosf(angle), (inverse ? -amplitude : amplitude) * sinf(angle)};
  }

  /// One value of the result, from its head and its token's turns.
  template <class T>
  [[nodiscard]] MXFOUR_INLINE float turned(const T* head, const Turn* turns, int column) const {
    const int at = column - (size - 2 * pairs);
    if (at < 0) return to_float(head[column]);
    const bool is_second = halves ? at >= pairs : at % 2 == 1;
    const int distance = halves ? pairs : 1;
    const Turn own = turns[!halves ? at / 2 : is_second ? at - pairs : at];
    const float other = to_float(head[is_second ? column - distance : column + distance]);
    return to_float(head[column]) * own.cos + (is_second ? other : -other) * own.sin;
  }
};

struct RouteProblem {
  int tokens;
  int experts;
  int top_k;
  bool is_f32;
  bool weights_are_f32;
  Scoring scoring;
  bool chooses;
  float scale;
  const float* bias;  // or null
  const void* logits;
  int32_t* ids;
  void* weights;      // in the backward pass their gradient, which is read
  void* grad_logits;  // null in the forward pass
  int64_t grad_stride;
  bool grad_is_f32 = false;
  bool is_independent = false;  // of the kernels that may still be running, so it runs beside them
};

/// A norm of BF16 with a branch in place, the router's product, and the choice from its rounded
/// logits.
struct NormAndRouteProblem {
  NormProblem norm;
  const Bf16* weight;
  const Bf16* bias;  // or null
  RouteProblem route;
};

}  // namespace mxfour
