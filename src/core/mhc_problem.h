// Checked arguments of the hyper-connections, as the ops hand them to a backend.
#pragma once

#include "format/bf16.h"
#include "format/gates.h"

namespace mxfour {

struct Streams {
  int tokens;
  int count;
  int hidden;
  bool are_f32;  // and otherwise BF16

  /// Calls visit(a value of their type).
  template <class Visit>
  void with_type(const Visit& visit) const {
    are_f32 ? visit(float{}) : visit(Bf16{});
  }
};

/// In the backward pass `x` is null, and the gates are gradients that are read.
struct MixProblem {
  Streams streams;
  GateSettings settings;
  const void* x;
  const float* projected;
  float* inverse_rms;
  float* pre;
  float* post;  // null with only `pre`
  float* comb;
  void* collapsed;     // or null
  float* grad_logits;  // null in the forward pass

  [[nodiscard]] MXFOUR_INLINE int mixes() const {
    return streams.count * (post == nullptr ? 1 : streams.count + 2);
  }

  template <int kStreams>
  [[nodiscard]] MXFOUR_INLINE Gates<kStreams> gates(int64_t token, float factor) const {
    return {settings, streams.count, projected + token * mixes(), factor};
  }

  /// All of one token's backward pass.
  template <int kStreams>
  MXFOUR_INLINE void differentiate(int64_t token) const {
    const int n = streams.count;
    const Gates<kStreams> own = gates<kStreams>(token, inverse_rms[token]);
    float* out = grad_logits + token * mixes();
    own.pre_backward(pre + token * n, out);
    if (post != nullptr) own.rest_backward(post + token * n, comb + token * n * n, out);
  }
};

struct InputGradientProblem {
  Streams streams;
  int mixes;
  const void* x;
  const float* fn;
  const float* grad_projected;
  const float* slope;
  const float* pre;  // null, or with the next
  const void* grad_collapsed;
  void* grad_x;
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
