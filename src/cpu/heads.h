// A query's or a key's way from its projection to its scores, and back.
#pragma once

#include "core/attention_problem.h"
#include "cpu/row_math.h"

namespace mxfour::cpu {

/// A head after its norm and its rotation, rounded after every operator as transformers does.
inline void turn(const AttentionProblem& p, int64_t token, const Bf16* head, const Bf16* gain,
                 float* out) {
  float values[kMaxHeadSize] = {};
  const float factor = gain == nullptr ? 1 : inverse_rms(dot(head, head, p.size), p.size, p.eps);
  for (int i = 0; i < p.size; ++i) values[i] = to_float(head[i]);
  for (int i = 0; gain != nullptr && i < p.size; ++i)
    values[i] = round_bf16(to_float(gain[i]) * round_bf16(values[i] * factor));
  const Bf16* turns = p.turns + token * p.size;
  const int half = p.size / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = to_float(turns[i]);
    const float sin = to_float(turns[half + i]);
    out[i] = round_bf16(round_bf16(values[i] * cos) - round_bf16(values[half + i] * sin));
    out[half + i] = round_bf16(round_bf16(values[half + i] * cos) + round_bf16(values[i] * sin));
  }
}

/// From the gradient of turn()'s result, which is overwritten, to that of `head`.
inline void turn_back(const AttentionProblem& p, int64_t token, const Bf16* head, const Bf16* gain,
                      float* grads, Bf16* out) {
  const Bf16* turns = p.turns + token * p.size;
  const int half = p.size / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = to_float(turns[i]);
    const float sin = to_float(turns[half + i]);
    const float first = grads[i];
    grads[i] = first * cos + grads[half + i] * sin;
    grads[half + i] = grads[half + i] * cos - first * sin;
  }
  if (gain != nullptr) {
    const float factor = inverse_rms(dot(head, head, p.size), p.size, p.eps);
    float along = 0;
    for (int i = 0; i < p.size; ++i) {
      grads[i] *= to_float(gain[i]);
      along += grads[i] * to_float(head[i]);
    }
    along *= factor * factor / p.size;
    for (int i = 0; i < p.size; ++i) grads[i] = (grads[i] - along * to_float(head[i])) * factor;
  }
  std::transform(grads, grads + p.size, out, to_bf16);
}

}  // namespace mxfour::cpu
