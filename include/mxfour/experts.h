#pragma once

#include <cstdint>
#include <optional>

#include "mxfour/context.h"
#include "mxfour/lora.h"
#include "mxfour/recipe.h"
#include "mxfour/tensor.h"
#include "mxfour/weights.h"

namespace mxfour {

/// E gated experts of hidden size H and intermediate size I.
struct Experts {
  Weights gate_up;                     ///< E gated matrices [2I, H]
  Weights down;                        ///< E matrices [H, I]
  std::optional<Tensor> gate_up_bias;  ///< FP32 [E, 2I], interleaved like the rows
  std::optional<Tensor> down_bias;     ///< FP32 [E, H]
  Recipe recipe = Recipe::kSilu;
  float limit = 0;                   ///< Where gate and up are clamped. kSilu has no clamp.
  std::optional<Lora> gate_up_lora;  ///< Its outputs are interleaved like the rows.
  std::optional<Lora> down_lora;
};

/// Each token's k slots. Id E marks an expert of another rank, and its slot is skipped.
struct Routing {
  Tensor ids;      ///< int32 or int64 [T, k]
  Tensor weights;  ///< BF16 or FP32 [T, k]
};

/// Scratch for a call in one direction with `slots` = T * k. Enough for any smaller call too.
int64_t experts_workspace_bytes(const Experts& experts, int64_t slots, bool backward);

/// What the forward pass keeps for the backward pass: about 4I bytes a slot. With adapters it keeps
/// their inputs as well.
int64_t experts_saved_bytes(const Experts& experts, int64_t slots);

/// Runs BF16 `x` [T, H] through its experts.
///
/// `out` is either BF16 [T, H], the weighted sum, or FP32 [T, k, H], each slot's output before its
/// rounding. An id outside [0, E] makes its row NaN and sets `status` (int32 [1]) to 1; nothing
/// here clears it. `saved` (uint8 [experts_saved_bytes()]) is filled if given. A BF16 `addend`
/// [T, H], such as a shared expert's output, joins the sum last, before its rounding.
void experts_forward(const Experts& experts, const Tensor& x, const Routing& routing,
                     const Tensor& out, const Tensor& status, const std::optional<Tensor>& saved,
                     const Context& context, const std::optional<Tensor>& addend = {});

/// Fills `saved` as experts_forward() would, and stops before the down projection.
void experts_save(const Experts& experts, const Tensor& x, const Routing& routing,
                  const Tensor& status, const Tensor& saved, const Context& context);

/// Where the backward pass writes. Those left empty are not computed.
struct ExpertsGradients {
  Tensor x;                       ///< BF16 [T, H]
  std::optional<Tensor> weights;  ///< FP32 [T, k]
  std::optional<Lora> gate_up_lora;
  std::optional<Lora> down_lora;
  bool adds = false;  ///< The adapters' gradients are added to what is there.
};

/// `grad_out` is BF16, shaped like the forward call's `out`. `saved` comes from that call, which
/// must have had the same experts, routing and `context.kernels`.
void experts_backward(const Experts& experts, const Tensor& grad_out, const Routing& routing,
                      const Tensor& saved, const ExpertsGradients& gradients,
                      const Context& context);

}  // namespace mxfour
