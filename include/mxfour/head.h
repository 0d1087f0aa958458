// The vocabulary head as a loss needs it. Tensors are contiguous.
//
// A log-probability has the bits that sample() gives the same token after the same hidden state.
#pragma once

#include <optional>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

/// The distribution is the softmax of `scale` x W^T / `temperature`.
struct Head {
  Tensor weight;  ///< BF16 [V, H], with H a multiple of 8
  float scale = 1;
  float temperature = 1;
};

struct Figures {
  float entropy;
  float mean_logit;  ///< After the scale and the temperature
  float log_sum_of_squares;
  float is_likeliest;  ///< 1 if no token is likelier than the target, and otherwise 0
};

struct Scores {
  Tensor log_probs;                 ///< FP32 [T]. NaN for a target outside the vocabulary
  std::optional<Tensor> figures{};  ///< FP32 [T, 4], as Figures

  /// FP32 [T, H]: each log-probability's gradient in its own row of x, or each entropy's, without
  /// the factor of scale / temperature.
  std::optional<Tensor> slopes{};
  bool of_entropy = false;
};

/// It holds all the rows' logits, so long inputs should come in parts.
int64_t score_workspace_bytes(const Head& head, int64_t rows, bool with_slopes);

/// Scores int64 `targets` [T] after BF16 `x` [T, H].
void score(const Head& head, const Tensor& x, const Tensor& targets, const Scores& scores,
           const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
