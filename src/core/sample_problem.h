// Checked arguments of the sampler, and the arithmetic of one draw.
//
// A draw is the best of the scaled logits plus Gumbel noise. The filters compare whole numbers, so
// that their sums are exact in any order.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "format/bits.h"
#include "mxfour/sampling.h"

namespace mxfour {

constexpr int kSampleChunk = 256;               // logits
constexpr int kTempered = 1 + kMaxTopLogProbs;  // a row's last Scored
constexpr int kScoredARow = kTempered + 1;
constexpr float kLeastTemperature = 1e-20F;

/// A row's distribution at a temperature of 1 / sharpness.
struct Softmax {
  float largest;
  float total;
  float sharpness;

  [[nodiscard]] MXFOUR_INLINE float exponent(float logit) const {
    return (logit - largest) * sharpness;
  }
  [[nodiscard]] MXFOUR_INLINE float log_prob(float logit) const {
    return exponent(logit) - logf(total);
  }
};

/// What the first pass finds in a chunk.
struct ChunkSummary {
  uint64_t best;  // the greatest bid
  float largest;
  float total;           // of exp(logit - largest)
  float tempered_total;  // the same at the temperature, if that is asked for
  float largest_edited;  // these after the edits, and at the temperature if top-p needs it
  float edited_total;
};

/// A plan's words are one of these for each row, and then their edits and masks.
struct SampleRow {
  uint64_t stream = 0;  // of noise
  int position = 0;     // negative in an idle row
  int given = 0;
  int top = 0;
  float sharpness = 0;  // 1 / temperature, or 0 for greedy
  int top_k = 0;
  float top_p = 0;
  uint32_t reach = 0;  // min-p, as a distance
  int edits = 0;       // the first word
  int edit_count = 0;
  int allowed = 0;  // the first word, or 0
  int tempers = 0;
};

struct SampleProblem {
  int rows;
  int vocabulary;
  float scale;
  const float* logits;
  const int32_t* words;
  Scored* scored;

  [[nodiscard]] MXFOUR_INLINE int chunks() const { return ceil_div(vocabulary, kSampleChunk); }
};

class Draw : public SampleRow {
 public:
  static constexpr uint32_t kFarthest = ~0U;
  static constexpr uint32_t kWeightless = 24U << 26;  // no mass is left at this distance

  MXFOUR_INLINE Draw(const SampleProblem& problem, int64_t row)
      : SampleRow(reinterpret_cast<const SampleRow*>(problem.words)[row]),
        out(problem.scored + row * kScoredARow),
        logits_(problem.logits + row * problem.vocabulary),
        words_(problem.words),
        scale_(problem.scale) {}

  [[nodiscard]] MXFOUR_INLINE bool is_idle() const { return position < 0; }
  [[nodiscard]] MXFOUR_INLINE bool is_edited() const { return edit_count > 0 || allowed != 0; }
  [[nodiscard]] MXFOUR_INLINE bool filters() const {
    return sharpness != 0 && (top_k > 0 || top_p < 1 || reach < kWeightless);
  }

  [[nodiscard]] MXFOUR_INLINE float logit(int token) const { return logits_[token] * scale_; }

  /// A token's logit after its edit and the mask.
  [[nodiscard]] MXFOUR_INLINE float edited(int token, float logit) const {
    if (allowed != 0 && (words_[allowed + token / 32] >> token % 32 & 1) == 0) return -INFINITY;
    const auto* edit = reinterpret_cast<const LogitEdit*>(words_ + edits);
    if (edit_count == 0) return logit;
    for (int count = edit_count; count > 1; count -= count / 2)
      edit += edit[count / 2].token <= token ? count / 2 : 0;
    if (edit->token != token) return logit;
    return (logit > 0 ? logit / edit->penalty : logit * edit->penalty) + edit->bias;
  }

  /// A gap between scaled logits in steps of 2^-26.
  static MXFOUR_INLINE uint32_t steps(float gap) {
    const float count = gap * 0x1p26F;
    return count >= 0 && count < 0x1p32F ? static_cast<uint32_t>(count) : kFarthest;
  }

  [[nodiscard]] MXFOUR_INLINE uint32_t distance(float logit, float largest) const {
    return steps((largest - logit) * sharpness);
  }

  [[nodiscard]] MXFOUR_INLINE float weight(float logit, float largest) const {
    return expf((logit - largest) * sharpness);
  }

  /// A probability in steps of 2^-31, given the total of the weights.
  static MXFOUR_INLINE uint32_t mass(uint32_t distance, float total) {
    const float weight = expf(static_cast<float>(distance) * -0x1p-26F);
    return static_cast<uint32_t>(rintf(weight * (0x1p31F / fmaxf(total, 1))));
  }

  /// The mass that top-p keeps, at least.
  [[nodiscard]] MXFOUR_INLINE uint32_t share_of(uint32_t total) const {
    return static_cast<uint32_t>(fmax(static_cast<double>(total) * top_p, 1.0));
  }

  /// 0 for a token that is ruled out.
  [[nodiscard]] MXFOUR_INLINE uint64_t bid(int token, float score) const {
    if (score == -INFINITY) return 0;
    if (sharpness != 0) {
      const auto bits = static_cast<uint32_t>(scramble(stream + token) >> 32);
      const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
      score = score * sharpness - logf(-log1pf(-uniform));
    }
    return ranking(score, token);
  }

  /// At least bid(), without its logarithms: the noise is at most -log(uniform).
  [[nodiscard]] uint64_t bound_on_bid(int token, float score) const {
    if (sharpness == 0) return ranking(score, token);
    const auto zeros = static_cast<float>(std::countl_zero(scramble(stream + token)));
    const float scaled = score * sharpness;
    return ranking(scaled + (0.7F * (zeros + 2) + 0x1p-20F * fabsf(scaled)), token);
  }

  [[nodiscard]] MXFOUR_INLINE Scored score(int token, const Softmax& softmax) const {
    return {token, softmax.log_prob(logit(token))};
  }

  /// The chosen token's.
  [[nodiscard]] MXFOUR_INLINE Scored score_of(uint64_t best, const Softmax& softmax) const {
    if (given < 0 && best == 0) return {0, quiet_nan()};
    return score(given < 0 ? ranked_index(best) : given, softmax);
  }

  Scored* out;

 private:
  const float* logits_;
  const int32_t* words_;
  float scale_;
};

}  // namespace mxfour
