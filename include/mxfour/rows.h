// The small ops between a layer's products. Tensors are contiguous, and those without a stated type
// are BF16 or FP32, the same throughout a call.
#pragma once

#include <optional>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

struct Norm {
  std::optional<Tensor> gain{};  ///< BF16 or FP32 [H]
  float eps = 1e-6F;
  bool rounds_first = false;  ///< Also before the gain, as Llama does.
  float branch_scale = 1;     ///< A branch is multiplied by this, and rounded.
};

/// out [T, H] = gain x / sqrt(mean x^2 + eps), rounded once. A `branch` [T, H] is first added to
/// `x`, in place.
void rms_norm(const Tensor& x, const Norm& norm, const Tensor& out, const Context& context,
              const std::optional<Tensor>& branch = {});

void rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& grad_out,
                       const Tensor& grad_x, const Context& context);

struct Rotation {
  static constexpr int kMaxPairs = 1024;

  Tensor positions;    ///< int64 [T]
  Tensor frequencies;  ///< FP32 [R], for the last 2 R values of each head
  float amplitude = 1;
  bool halves = false;   ///< A pair is i and i + R, and otherwise 2 i and 2 i + 1.
  bool inverse = false;  ///< The other direction, which is also the backward pass.
};

/// Turns `x` [T, heads, D] in FP32, and rounds once.
void rope(const Tensor& x, const Rotation& rotation, const Tensor& out, const Context& context);

enum class Scoring {
  kSqrtSoftplus,  ///< DeepSeek-V4: a weight is the expert's share of the chosen scores.
  kSoftmax,       ///< gpt-oss: the softmax of the chosen logits.
  kSoftmaxOfAll,  ///< The chosen experts' entries in the softmax of all.
};

struct Router {
  Scoring scoring = Scoring::kSqrtSoftplus;
  float scale = 1;
  std::optional<Tensor> bias{};  ///< FP32 [E], added to the scores for the choice alone
  bool chooses = true;           ///< Otherwise the ids are given.
};

/// From `logits` [T, E] to int32 `ids` [T, k], best first with ties to the lower id, and `weights`
/// [T, k], which may be FP32 in any case. A given id outside the experts makes its token's weights
/// NaN.
void route(const Tensor& logits, const Router& router, const Tensor& ids, const Tensor& weights,
           const Context& context);

/// In any case `grad_weights` may be FP32, and `grad_logits` BF16, with rows that lie apart.
void route_backward(const Tensor& logits, const Router& router, const Tensor& ids,
                    const Tensor& grad_weights, const Tensor& grad_logits, const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
