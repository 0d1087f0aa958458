// Checked arguments of the sampler, and the arithmetic of one draw.
//
// A draw is the best of the scaled logits plus Gumbel noise. The filters compare whole numbers, so
// that their sums are exact in any order.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "format/bits.h"

namespace mxfour {

constexpr int kSampleChunk = 256;  // logits

/// What the first pass finds in a chunk.
struct ChunkSummary {
  uint64_t best;  // the greatest bid
  float largest;
  float total;         // of exp(logit - largest)
  float scaled_total;  // the same at the temperature, if top-p needs it
};

struct SampleProblem {
  int rows;
  int vocabulary;
  const float* logits;
  const float* settings;
  const int64_t* seeds;
  const int32_t* ends;
  int32_t* positions;
  int32_t* tokens;
  float* log_probs;

  [[nodiscard]] MXFOUR_INLINE int chunks() const { return ceil_div(vocabulary, kSampleChunk); }
};

class Draw {
 public:
  static constexpr uint32_t kFarthest = ~0U;
  static constexpr uint32_t kWeightless = 24U << 26;  // no mass is left at this distance

  MXFOUR_INLINE Draw(const SampleProblem& problem, int64_t row)
      : logits(problem.logits + row * problem.vocabulary),
        is_greedy(!(problem.settings[3 * row] > 1e-20F)),
        top_k(static_cast<int>(fminf(problem.settings[3 * row + 1], problem.vocabulary))),
        top_p(problem.settings[3 * row + 2]),
        sharpness_(is_greedy ? 1 : 1 / problem.settings[3 * row]),
        stream_(scramble(scramble(problem.seeds[row]) + problem.positions[row])) {}

  [[nodiscard]] MXFOUR_INLINE bool filters() const {
    return !is_greedy && (top_k > 0 || top_p < 1);
  }

  /// How far a scaled logit lies below the largest, in steps of 2^-26.
  [[nodiscard]] MXFOUR_INLINE uint32_t distance(float logit, float largest) const {
    const float steps = (largest - logit) * sharpness_ * 0x1p26F;
    return steps >= 0 && steps < 0x1p32F ? static_cast<uint32_t>(steps) : kFarthest;
  }

  [[nodiscard]] MXFOUR_INLINE float weight(float logit, float largest) const {
    return expf((logit - largest) * sharpness_);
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

  [[nodiscard]] MXFOUR_INLINE uint64_t bid(int token, float score) const {
    if (!is_greedy) {
      const auto bits = static_cast<uint32_t>(scramble(stream_ + token) >> 32);
      const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
      score = score * sharpness_ - logf(-log1pf(-uniform));
    }
    return ranking(score, token);
  }

  /// No bid, as from logits that are all NaN, takes token 0.
  MXFOUR_INLINE void finish(const SampleProblem& p, int64_t row, uint64_t best, float largest,
                            float total) const {
    const int token = best == 0 ? 0 : ranked_index(best);
    const int next = p.positions[row] + 1;
    p.tokens[row] = token;
    p.log_probs[row] = (logits[token] - largest) - logf(total);
    p.positions[row] = next < p.ends[row] ? next : -1;
  }

  const float* logits;
  bool is_greedy;
  int top_k;
  float top_p;

 private:
  /// SplitMix64's output for this counter.
  static MXFOUR_INLINE uint64_t scramble(uint64_t value) {
    value = (value + 1) * 0x9E3779B97F4A7C15;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
    value = (value ^ value >> 27) * 0x94D049BB133111EB;
    return value ^ value >> 31;
  }

  float sharpness_;
  uint64_t stream_;
};

}  // namespace mxfour
