// DeepSeek-V4's hyper-connections: n streams of H values for each of T tokens.
//
// Streams are BF16 or FP32, the same throughout a call. Everything else is FP32, and all tensors
// are contiguous. A site has M = n (n + 2) mixes, or M = n if it has only `pre`.
#pragma once

#include <optional>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

/// In how many parts a device sums a token's n H values.
int64_t mhc_slices(Device device, int64_t columns);

/// Where the flattened streams times `fn` go, followed by the sum of their squares.
struct MhcProjection {
  Tensor fn;    ///< [M, n H]
  Tensor sums;  ///< [T, mhc_slices(), M + 1]
};

void mhc_project(const Tensor& x, const MhcProjection& projection, const Context& context);

struct MhcSite {
  static constexpr int kMaxStreams = 8;
  static constexpr int kMaxIterations = 64;

  Tensor scale;  ///< [3], or [1] with only `pre`
  Tensor base;   ///< [M]
  Tensor mixes;  ///< [T, M + 1], which mhc_mix() writes: the whole projection, then 1 / RMS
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

/// The sublayer's input, which mhc_mix() makes if there is a `sum`.
struct MhcCollapse {
  std::optional<Tensor> sum{};        ///< [T, H]
  std::optional<Tensor> pre{};        ///< [T, n], to sum by in place of the site's own
  std::optional<Tensor> gain{};       ///< [H]
  std::optional<Tensor> normed{};     ///< [T, H]: the sum's RMSNorm by `gain`. It may be `sum`.
  std::optional<Tensor> quantised{};  ///< BF16 [T, H]: qdq() of `normed`
  int qdq_block = 128;                ///< Or 32
};

/// The gates of `x` [T, n, H], from the `sums` of its projection.
void mhc_mix(const Tensor& x, const Tensor& sums, const MhcSite& site, const MhcGates& gates,
             const MhcCollapse& collapse, const Context& context);

/// `grad_mixes` [T, M + 1] gets the projection's gradient, then the multiple of `x` that the RMS
/// adds to the streams'. `terms` [T, M + scales] gets each token's share of those of base and
/// scale.
void mhc_mix_backward(const Tensor& x, const MhcSite& site, const MhcGates& gradients,
                      const Tensor& grad_mixes, const Tensor& terms, const Context& context);

/// What else reaches the streams' gradient.
struct MhcInflows {
  std::optional<Tensor> pre{};       ///< [T, n], with the next
  std::optional<Tensor> grad_sum{};  ///< [T, H]
  std::optional<Tensor> addend{};    ///< [T, n, H]
};

/// In how many parts mhc_input_gradient() can also give the gradient of `fn`. None, unless it has a
/// GPU, up to four BF16 streams, and rows on 16-byte boundaries.
int64_t mhc_fn_parts(const Tensor& x, const Tensor& fn, const MhcInflows& inflows);

/// The gradient of `fn` is the sum of `fn_parts` [mhc_fn_parts(), M, n H].
void mhc_input_gradient(const Tensor& x, const Tensor& fn, const Tensor& grad_mixes,
                        const MhcInflows& inflows, const Tensor& grad_x, const Context& context,
                        const std::optional<Tensor>& fn_parts = {});

/// out[t, k] = sum over j of comb[t, j, k] x[t, j], + post[t, k] y[t], for k below m. Collapsing is
/// this with m = 1 and no `y`. As gradients, any member may be absent.
struct MhcBlend {
  std::optional<Tensor> x;     ///< [T, n, H]
  std::optional<Tensor> comb;  ///< [T, n, m]
  std::optional<Tensor> y;     ///< [T, H]
  std::optional<Tensor> post;  ///< [T, m]
};

/// With `next`, also mhc_project() of `out`: on a GPU, for four streams, in the same pass.
void mhc_blend(const MhcBlend& in, const Tensor& out, const std::optional<MhcProjection>& next,
               const Context& context);

void mhc_blend_backward(const MhcBlend& in, const Tensor& grad_out, const MhcBlend& gradients,
                        const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
