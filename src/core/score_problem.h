// Checked arguments of the step between the head's two products, and its arithmetic.
#pragma once

#include "core/sample_problem.h"
#include "format/bf16.h"
#include "mxfour/head.h"

namespace mxfour {

struct ScoreProblem {
  int rows;
  int vocabulary;
  int64_t stride;  // of the logits' rows, a multiple of 4
  float scale;
  float sharpness;
  float* logits;  // with slopes, each row's beginning becomes their BF16 gradients
  const int64_t* targets;
  float* log_probs;
  Figures* figures;  // or null
  bool has_slopes;
  bool of_entropy;

  /// -1 if there is no such token.
  [[nodiscard]] MXFOUR_INLINE int target(int64_t row) const {
    return targets[row] >= 0 && targets[row] < vocabulary ? static_cast<int>(targets[row]) : -1;
  }
};

/// Sums over a row's tokens, from which its figures follow.
struct FigureSums {
  float surprise = 0;
  float log_probs = 0;
  float squares = 0;

  MXFOUR_INLINE void add(float probability, float log_prob) {
    surprise -= probability * log_prob;
    log_probs += log_prob;
    squares += probability * probability;
  }

  [[nodiscard]] MXFOUR_INLINE Figures figures(const Softmax& softmax, int vocabulary,
                                              float target_logit) const {
    return {surprise,
            log_probs / vocabulary + logf(softmax.total) + softmax.largest * softmax.sharpness,
            logf(squares), target_logit == softmax.largest ? 1.0F : 0.0F};
  }
};

/// A log-probability's slope is -p in the other logits. In its own it is 1 - p, where p may be
/// within a rounding of 1.
MXFOUR_INLINE float slope_of_target(float log_prob) { return -expm1f(log_prob); }

MXFOUR_INLINE float slope_of_entropy(float probability, float log_prob, float entropy) {
  return -probability * (log_prob + entropy);
}

}  // namespace mxfour
