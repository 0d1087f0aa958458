// One token's routing, for a team of lanes: a warp, or a single thread.
#pragma once

#include "core/row_problems.h"

namespace mxfour {

/// A Team has kLanes, its own `lane`, sync(), and max() and sum() over its lanes.
template <class T, class Team>
class TokenRouter {
 public:
  MXFOUR_INLINE TokenRouter(const RouteProblem& problem, int64_t token, Team team)
      : TokenRouter(problem, token, team,
                    static_cast<const T*>(problem.logits) + token * problem.experts,
                    problem.ids + token * problem.top_k) {}

  /// With the token's logits and ids somewhere nearer.
  MXFOUR_INLINE TokenRouter(const RouteProblem& problem, int64_t token, Team team, const T* logits,
                            int32_t* ids)
      : p_(problem), team_(team), logits_(logits), ids_(ids), token_(token) {}

  MXFOUR_INLINE void run() {
    if (p_.chooses) choose();
    for (int i = team_.lane; i < p_.top_k; i += Team::kLanes) largest_ = fmaxf(largest_, logit(i));
    largest_ = team_.max(largest_);
    const float total = p_.scoring == Scoring::kSoftmaxOfAll
                            ? total_of_all()
                            : sum([&](int i) { return share(i); }) + 1e-20F;
    if (p_.grad_logits != nullptr) return differentiate(total);
    for (int i = team_.lane; i < p_.top_k; i += Team::kLanes)
      put(p_.weights, p_.weights_are_f32, token_ * p_.top_k + i, p_.scale * (share(i) / total));
  }

 private:
  static MXFOUR_INLINE void put(void* array, bool is_f32, int64_t at, float value) {
    if (is_f32) {
      static_cast<float*>(array)[at] = value;
    } else {
      static_cast<Bf16*>(array)[at] = to_bf16(value);
    }
  }

  [[nodiscard]] MXFOUR_INLINE bool is_softmax() const {
    return p_.scoring != Scoring::kSqrtSoftplus;
  }

  [[nodiscard]] MXFOUR_INLINE float total_of_all() const {
    float own = 0;
    for (int expert = team_.lane; expert < p_.experts; expert += Team::kLanes)
      own += expf(to_float(logits_[expert]) - largest_);
    return team_.sum(own);
  }

  static MXFOUR_INLINE float sqrt_softplus(float z) {
    return sqrtf((z > 0 ? z : 0) + log1pf(expf(-fabsf(z))));
  }

  /// A NaN is chosen, and so shows in the weights.
  [[nodiscard]] MXFOUR_INLINE uint64_t key(int expert) const {
    const float z = to_float(logits_[expert]);
    const float score =
        (is_softmax() ? z : sqrt_softplus(z)) + (p_.bias == nullptr ? 0 : p_.bias[expert]);
    return ranking(score, expert);
  }

  /// Each lane offers its best expert that is not yet chosen. It keeps the keys of its first few.
  MXFOUR_INLINE void choose() const {
    constexpr int kKept = 2 * sizeof(T);  // FP32 logits are DeepSeek's, of 256 experts
    uint64_t kept[kKept];
    MXFOUR_UNROLL(8)
    for (int i = 0; i < kKept; ++i) {
      const int expert = team_.lane + i * Team::kLanes;
      kept[i] = expert < p_.experts ? key(expert) : 0;
    }
    uint64_t own = 0;
    uint64_t last = 0;
    for (int i = 0; i < p_.top_k; ++i) {
      const auto offer = [&](uint64_t candidate) {
        if (candidate > own && (i == 0 || candidate < last)) own = candidate;
      };
      if (own == last) {
        own = 0;
        MXFOUR_UNROLL(8)
        for (const uint64_t candidate : kept) offer(candidate);
        MXFOUR_UNROLL(1)
        for (int expert = team_.lane + kKept * Team::kLanes; expert < p_.experts;
             expert += Team::kLanes)
          offer(key(expert));
      }
      last = team_.max(own);
      if (team_.lane == 0) ids_[i] = ranked_index(last);
    }
    team_.sync();
  }

  /// These take a place among the chosen.
  [[nodiscard]] MXFOUR_INLINE float logit(int i) const {
    return ids_[i] >= 0 && ids_[i] < p_.experts ? to_float(logits_[ids_[i]]) : quiet_nan();
  }

  [[nodiscard]] MXFOUR_INLINE float share(int i) const {
    return is_softmax() ? expf(logit(i) - largest_) : sqrt_softplus(logit(i));
  }

  [[nodiscard]] MXFOUR_INLINE float slope(int i) const {
    const float own = share(i);
    return is_softmax() || own == 0 ? own : 0.5F / (1 + expf(-logit(i))) / own;
  }

  template <class Term>
  [[nodiscard]] MXFOUR_INLINE float sum(const Term& term) const {
    float own = 0;
    for (int i = team_.lane; i < p_.top_k; i += Team::kLanes) own += term(i);
    return team_.sum(own);
  }

  [[nodiscard]] MXFOUR_INLINE float grad_of_weight(int i) const {
    const int64_t at = token_ * p_.top_k + i;
    return p_.weights_are_f32 ? static_cast<const float*>(p_.weights)[at]
                              : to_float(static_cast<const Bf16*>(p_.weights)[at]);
  }

  /// A table of ids may name an expert twice.
  MXFOUR_INLINE void differentiate(float total) const {
    const float along = sum([&](int i) { return grad_of_weight(i) * share(i); }) / total;
    const bool is_of_all = p_.scoring == Scoring::kSoftmaxOfAll;
    for (int expert = team_.lane; expert < p_.experts; expert += Team::kLanes) {
      float grad = is_of_all ? -along * expf(to_float(logits_[expert]) - largest_) : 0;
      for (int i = 0; i < p_.top_k; ++i) {
        if (ids_[i] == expert) grad += (grad_of_weight(i) - (is_of_all ? 0 : along)) * slope(i);
      }
      put(p_.grad_logits, p_.grad_is_f32, token_ * p_.grad_stride + expert,
          p_.scale * grad / total);
    }
  }

  const RouteProblem& p_;
  Team team_;
  const T* logits_;
  int32_t* ids_;
  int64_t token_;
  float largest_ = -INFINITY;
};

}  // namespace mxfour
