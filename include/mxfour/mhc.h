// DeepSeek-V4's hyper-connections: n streams of H values for each of T tokens.
//
// Streams are BF16 or FP32, the same throughout a call. Everything else is FP32, and all tensors
// are contiguous. A site has M = n (n + 2) mixes, or M = n if it has only `pre`.
#pragma once

#include <optional>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

namespace mxfour {

/// What a site's gates are made from.
struct MhcSite {
  static constexpr int kMaxStreams = 8;
  static constexpr int kMaxIterations = 64;

  Tensor projected;    ///< [T, M]: the flattened streams times fn, as from dense_forward()
  Tensor scale;        ///< [3], or [1] with only `pre`
  Tensor base;         ///< [M]
  Tensor inverse_rms;  ///< [T], which mhc_mix() writes
  int iterations = 20;
  float norm_eps = 1e-6F;
  float eps = 1e-6F;
};

/// The gates, or their gradients.
struct MhcGates {
  Tensor pre;                    ///< [T, n]
  std::optional<Tensor> post{};  ///< [T, n]
  std::optional<Tensor> comb{};  ///< [T, n, n], whose first n is the source
};

/// The gates of `x` [T, n, H] and, in the same pass, its streams summed by `pre` into [T, H].
void mhc_mix(const Tensor& x, const MhcSite& site, const MhcGates& gates,
             const std::optional<Tensor>& collapsed, const Context& context);

/// To the gradient [T, M] of the logits, which are projected * inverse_rms * scale + base.
void mhc_mix_backward(const MhcSite& site, const MhcGates& gradients, const Tensor& grad_logits,
                      const Context& context);

/// grad_x [T, n, H] = grad_projected [T, M] fn [M, n H] + slope [T] x, and with the last two
/// also + pre [T, n] grad_collapsed [T, H].
void mhc_input_gradient(const Tensor& x, const Tensor& fn, const Tensor& grad_projected,
                        const Tensor& slope, const std::optional<Tensor>& pre,
                        const std::optional<Tensor>& grad_collapsed, const Tensor& grad_x,
                        const Context& context);

/// out[t, k] = sum over j of comb[t, j, k] x[t, j], + post[t, k] y[t], for k below m. Collapsing is
/// this with m = 1 and no `y`. As gradients, any member may be absent.
struct MhcBlend {
  std::optional<Tensor> x;     ///< [T, n, H]
  std::optional<Tensor> comb;  ///< [T, n, m]
  std::optional<Tensor> y;     ///< [T, H]
  std::optional<Tensor> post;  ///< [T, m]
};

void mhc_blend(const MhcBlend& in, const Tensor& out, const Context& context);

void mhc_blend_backward(const MhcBlend& in, const Tensor& grad_out, const MhcBlend& gradients,
                        const Context& context);

}  // namespace mxfour
