// The choice of the next token, and log-probabilities. Tensors are contiguous.
#pragma once

#include <span>
#include <vector>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

constexpr int kMaxTopLogProbs = 20;

/// The filters apply in this order, after the temperature, and keep ties.
struct Sampling {
  float temperature = 1;  ///< 0 is greedy, and its ties go to the lower id.
  int top_k = 0;          ///< 0 keeps all.
  float top_p = 1;
  float min_p = 0;

  /// The token is the best after noise, which follows from the seed, the position and the token.
  uint64_t seed = 0;
};

/// A positive logit is divided by `penalty` and a negative one multiplied. Then `bias` is added.
struct LogitEdit {
  int32_t token = 0;
  float penalty = 1;
  float bias = 0;
};

/// What to do with one row of logits.
struct Choice {
  Sampling sampling{};
  int position = 0;
  int given = -1;                       ///< A token to score instead of drawing one
  int top = 0;                          ///< How many of the likeliest tokens to report
  std::span<const LogitEdit> edits{};   ///< By ascending token
  std::span<const uint32_t> allowed{};  ///< Bit t % 32 of word t / 32 for token t; empty for all
  bool tempers = false;  ///< Also score a drawn token at the temperature, which must be above 0.
};

/// A log-probability is before any edit or filter, and at temperature 1 unless it is tempered. It
/// is NaN if the logits are not finite or nothing could be drawn.
struct Scored {
  int32_t token = 0;
  float log_prob = 0;
};

/// Throws if a setting is out of range.
void check_choice(const Choice& choice, int64_t vocabulary);

/// Words for the caller to copy to the device. Of at least `rows`, those without a choice are idle.
std::vector<int32_t> plan_sampling(std::span<const Choice> choices, int64_t vocabulary,
                                   int rows = 0);

int64_t sample_workspace_bytes(int64_t rows, int64_t vocabulary);

/// From `scale` times FP32 `logits` [B, V] to `scored` (int32 [B, kMaxTopLogProbs + 2, 2]): each
/// row's token, its likeliest, and last its token tempered, as Scored. `words` (int32) is the plan.
void sample(const Tensor& logits, float scale, const Tensor& words, const Tensor& scored,
            const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
