// Checked arguments of the hyper-connections, as the ops hand them to a backend.
#pragma once

#include <algorithm>

#include "core/row_problems.h"
#include "format/gates.h"

namespace mxfour {

constexpr int kMostMixes = MhcSite::kMaxStreams * (MhcSite::kMaxStreams + 2);

struct Streams {
  int tokens;
  int count;
  int hidden;
  bool are_f32;  // and otherwise BF16
};

struct ProjectProblem {
  Streams streams;
  int mixes;
  int slices;
  const void* x;
  const float* fn;
  float* sums;
};

/// In the backward pass the gates are gradients that are read.
struct MixProblem {
  Streams streams;
  GateSettings settings;
  float* mixes;
  float* pre;
  float* post;  // null with only `pre`
  float* comb;

  const void* x;
  const float* sums;
  int slices;
  const float* given_pre;  // these four may be null
  void* collapsed;
  const float* gain;
  void* normed;
  Bf16* quantised;  // or null
  int qdq_block;

  float* grad_mixes;  // null in the forward pass
  float* terms;

  [[nodiscard]] MXFOUR_INLINE int count() const {
    return streams.count * (post == nullptr ? 1 : streams.count + 2);
  }

  /// One of a token's mixes or, at count(), its 1 / RMS.
  [[nodiscard]] MXFOUR_INLINE float total(int64_t token, int index) const {
    constexpr int kBatch = 16;  // loads in flight
    const int64_t width = count() + 1;
    const float* parts = sums + token * slices * width + index;
    float sum = 0;
    const auto add = [&](int first, int end) {
      float batch[kBatch];
      MXFOUR_UNROLL(16)
      for (int i = 0; i < kBatch; ++i) batch[i] = i < end ? parts[(first + i) * width] : 0;
      for (const float part : batch) sum += part;
    };
    const int rest = slices % kBatch;
    MXFOUR_UNROLL(1)
    for (int first = 0; first < slices - rest; first += kBatch) add(first, kBatch);
    if (rest > 0) add(slices - rest, rest);
    if (index < count()) return sum;
    return inverse_rms(sum, streams.count * streams.hidden, settings.norm_eps);
  }

  /// Writes a token's gates, from its `own` totals.
  template <int kStreams>
  MXFOUR_INLINE void open(const GateSettings& with, int64_t token, const float* own) const {
    const int n = kStreams > 0 ? kStreams : streams.count;
    const Gates<kStreams> gates(with, n, own, own[count()]);
    if (post != nullptr) gates.rest(post + token * n, comb + token * n * n);
    for (int i = 0; i < n; ++i) pre[token * n + i] = gates.pre(i);
  }

  /// All of one token's backward pass. `record` is scratch, as for Gates::rest_backward().
  template <int kStreams>
  MXFOUR_INLINE void differentiate(int64_t token, float* record) const {
    const int n = kStreams > 0 ? kStreams : streams.count;
    const int scales = post == nullptr ? 1 : 3;
    // All is read before anything is written, so that the loads overlap.
    float own[kMostMixes]{};
    float scale[3]{};
    for (int m = 0; m < n * (n + 2); ++m)
      own[m] = m < count() ? mixes[token * (count() + 1) + m] : 0;
    for (int gate = 0; gate < 3; ++gate) scale[gate] = gate < scales ? settings.scale[gate] : 0;
    const float factor = mixes[token * (count() + 1) + count()];
    const Gates<kStreams> gates(settings, n, own, factor);
    float logits[kMostMixes];  // their gradients
    gates.pre_backward(pre + token * n, logits);
    if (post != nullptr)
      gates.rest_backward(post + token * n, comb + token * n * n, record, logits);

    float* grads = grad_mixes + token * (count() + 1);
    float* shares = terms + token * (count() + scales);
    float along = 0;
    MXFOUR_UNROLL(3)
    for (int gate = 0; gate < 3; ++gate) {
      if (gate >= scales) break;
      float grad_scale = 0;
      for (int m = gate * n; m < (gate == 2 ? 2 + n : gate + 1) * n; ++m) {
        shares[m] = logits[m];  // NOLINT(clang-analyzer-security.ArrayBound): n is positive
        grads[m] = logits[m] * scale[gate] * factor;
        grad_scale += logits[m] * own[m] * factor;
      }
      shares[count() + gate] = grad_scale;
      along += grad_scale * scale[gate];
    }
    grads[count()] = -along * factor * factor / (n * streams.hidden);
  }
};

/// How many blocks share the tokens for each few columns of the streams' gradient. Each must load
/// its part of fn, and may write a part of its gradient.
inline int64_t walks_over(int64_t tokens) {
  return std::max(ceil_div(tokens, 1024), std::min<int64_t>(ceil_div(tokens, 128), 4));
}

struct InputGradientProblem {
  Streams streams;
  int mixes;
  const void* x;
  const float* fn;
  const float* grad_mixes;
  const float* pre;  // null, or with the next
  const void* grad_collapsed;
  const void* addend;  // or null
  void* grad_x;
  float* fn_parts;  // or null
  int parts;
};

/// The inputs of a blend, or their gradients. Its sources are the streams, and then `y`.
struct BlendOperands {
  void* x;
  float* comb;
  void* y;
  float* post;
};

struct BlendProblem {
  Streams streams;
  int targets;
  BlendOperands in;
  void* out;  // in the backward pass its gradient, which is read
  bool backward;
  BlendOperands gradients;
  ProjectProblem next;  // of `out`, if it has an `fn`

  [[nodiscard]] MXFOUR_INLINE int sources() const {
    return streams.count + (in.y == nullptr ? 0 : 1);
  }

  /// Null if `of` lacks it, as for the next.
  template <class T>
  [[nodiscard]] MXFOUR_INLINE T* source(const BlendOperands& of, int64_t token, int j) const {
    const bool is_stream = j < streams.count;
    T* all = static_cast<T*>(is_stream ? of.x : of.y);
    return all == nullptr ? all
                          : all + (is_stream ? token * streams.count + j : token) * streams.hidden;
  }

  /// A source's weight for each target.
  [[nodiscard]] MXFOUR_INLINE float* weights(const BlendOperands& of, int64_t token, int j) const {
    const bool is_stream = j < streams.count;
    float* all = is_stream ? of.comb : of.post;
    return all == nullptr ? all : all + (is_stream ? token * streams.count + j : token) * targets;
  }

  template <class T>
  [[nodiscard]] MXFOUR_INLINE T* target(int64_t token, int k) const {
    return static_cast<T*>(out) + (token * targets + k) * streams.hidden;
  }
};

}  // namespace mxfour
