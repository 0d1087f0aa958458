// One token's hyper-connection gates from its mixes, and the way back.
#pragma once

#include <cmath>

#include "format/bits.h"
#include "mxfour/mhc.h"

namespace mxfour {

struct GateSettings {
  const float* scale;
  const float* base;
  int iterations;
  float norm_eps;
  float eps;
};

/// With kStreams above 0 that is their number, and the matrix lives in registers.
template <int kStreams>
class Gates {
 public:
  MXFOUR_INLINE Gates(const GateSettings& settings, int streams, const float* projected,
                      float inverse_rms)
      : settings_(settings), streams_(streams), projected_(projected), inverse_rms_(inverse_rms) {}

  [[nodiscard]] MXFOUR_INLINE float pre(int i) const {
    return sigmoid(logit(0, i)) + settings_.eps;
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): the check misses dependent assignments
  MXFOUR_INLINE void rest(float* post, float* comb) const {
    float logits[kMost];  // all is read before anything is written, so that the loads overlap
    for (int i = 0; i < n(); ++i) logits[i] = logit(1, i);
    Matrix c;
    sinkhorn(c, [](int, int, float) {});
    for (int i = 0; i < n(); ++i) post[i] = 2 * sigmoid(logits[i]);
    for_each([&](int j, int k) { comb[j * n() + k] = c[j][k]; });
  }

  /// These two write their parts of the logits' gradient.
  MXFOUR_INLINE void pre_backward(const float* grad_pre, float* out) const {
    for (int i = 0; i < n(); ++i) out[i] = grad_pre[i] * slope(logit(0, i));
  }

  /// `divisors` has room for 2 * iterations * n.
  MXFOUR_INLINE void rest_backward(const float* grad_post, const float* grad_comb, float* divisors,
                                   float* out) const {  // NOLINT(readability-non-const-parameter)
    for (int i = 0; i < n(); ++i) out[n() + i] = 2 * grad_post[i] * slope(logit(1, i));

    // Each step is undone by its divisors, so no earlier matrix has to be kept.
    Matrix c;
    Matrix grad;
    sinkhorn(c, [&](int step, int line, float divisor) { divisors[step * n() + line] = divisor; });
    for_each([&](int j, int k) { grad[j][k] = grad_comb[j * n() + k]; });
    for (int step = 2 * settings_.iterations - 1; step > 0; step -= 2) {
      undo<true>(divisors + step * n(), c, grad);
      if (step > 1) undo<false>(divisors + (step - 1) * n(), c, grad);
    }
    softmax(c);
    for (int j = 0; j < n(); ++j) {
      float along = 0;
      for (int k = 0; k < n(); ++k) along += grad[j][k] * c[j][k];
      for (int k = 0; k < n(); ++k) out[(2 + j) * n() + k] = c[j][k] * (grad[j][k] - along);
    }
  }

 private:
  static constexpr int kMost = kStreams > 0 ? kStreams : MhcSite::kMaxStreams;
  using Matrix = float[kMost][kMost];

  [[nodiscard]] MXFOUR_INLINE int n() const { return kStreams > 0 ? kStreams : streams_; }

  /// Of pre (0), post (1) or comb (2).
  [[nodiscard]] MXFOUR_INLINE float logit(int gate, int i) const {
    const int at = gate * n() + i;
    return projected_[at] * inverse_rms_ * settings_.scale[gate] + settings_.base[at];
  }

  /// On a GPU within two units in the last place, for a fraction of the latency. Only the first
  /// columns' sums can be subnormal.
  template <bool kMayBeTiny = false>
  static MXFOUR_INLINE float reciprocal(float value) {
#ifdef __CUDA_ARCH__
    if (kMayBeTiny) return __fdividef(1, value);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return 1 / value;
#endif
  }

  static MXFOUR_INLINE float sigmoid(float value) { return 1 / (1 + expf(-value)); }
  static MXFOUR_INLINE float slope(float value) { return sigmoid(value) * sigmoid(-value); }

  template <class Visit>
  MXFOUR_INLINE void for_each(const Visit& visit) const {
    for (int j = 0; j < n(); ++j) {
      for (int k = 0; k < n(); ++k) visit(j, k);
    }
  }

  template <bool kIsColumn>
  static MXFOUR_INLINE float& at(Matrix& c, int line, int i) {
    return kIsColumn ? c[i][line] : c[line][i];
  }

  MXFOUR_INLINE void softmax(Matrix& c) const {
    for_each([&](int j, int k) { c[j][k] = logit(2, j * n() + k); });
    for (int j = 0; j < n(); ++j) {
      float largest = c[j][0];
      for (int k = 1; k < n(); ++k) largest = fmaxf(largest, c[j][k]);
      float sum = 0;
      for (int k = 0; k < n(); ++k) sum += c[j][k] = expf(c[j][k] - largest);
      for (int k = 0; k < n(); ++k) c[j][k] *= reciprocal(sum);
    }
  }

  /// Step 0 is the softmax. Odd steps divide columns by their sums, and even steps rows.
  template <class Record>
  MXFOUR_INLINE void sinkhorn(Matrix& c, const Record& record) const {
    softmax(c);
    for_each([&](int j, int k) { c[j][k] += settings_.eps; });
    normalise<true, true>(c, 1, record);
    for (int step = 2; step < 2 * settings_.iterations; step += 2) {
      normalise<false>(c, step, record);
      normalise<true>(c, step + 1, record);
    }
  }

  template <bool kIsColumn, bool kIsFirst = false, class Record>
  MXFOUR_INLINE void normalise(Matrix& c, int step, const Record& record) const {
    for (int line = 0; line < n(); ++line) {
      float divisor = settings_.eps;
      for (int i = 0; i < n(); ++i) divisor += at<kIsColumn>(c, line, i);
      record(step, line, divisor);
      const float factor = reciprocal<kIsFirst>(divisor);
      for (int i = 0; i < n(); ++i) at<kIsColumn>(c, line, i) *= factor;
    }
  }

  template <bool kIsColumn>
  MXFOUR_INLINE void undo(const float* divisors, Matrix& c, Matrix& grad) const {
    for (int line = 0; line < n(); ++line) {
      float along = 0;
      for (int i = 0; i < n(); ++i)
        along += at<kIsColumn>(grad, line, i) * at<kIsColumn>(c, line, i);
      const float factor = reciprocal<kIsColumn>(divisors[line]);
      for (int i = 0; i < n(); ++i) {
        at<kIsColumn>(grad, line, i) = (at<kIsColumn>(grad, line, i) - along) * factor;
        at<kIsColumn>(c, line, i) *= divisors[line];
      }
    }
  }

  GateSettings settings_;
  int streams_;
  const float* projected_;
  float inverse_rms_;
};

}  // namespace mxfour
