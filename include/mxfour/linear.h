#pragma once

#include <cstdint>
#include <optional>

#include "mxfour/context.h"
#include "mxfour/lora.h"
#include "mxfour/tensor.h"
#include "mxfour/weights.h"

namespace mxfour {

/// Scratch for a call in either direction with up to `tokens` rows, and an adapter of this rank.
int64_t linear_workspace_bytes(const Weights& weight, int64_t tokens, int64_t rank = 0);

/// out [T, N] = x [T, K] W^T + bias, for one MXFP4 matrix W [N, K]. `x` and `out` are BF16 and
/// `bias` [N] is FP32. Sums are FP32 and round once. `lora` has E = 1.
void linear_forward(const Weights& weight, const Tensor& x, const std::optional<Tensor>& bias,
                    const Tensor& out, const Context& context,
                    const std::optional<Lora>& lora = {});

/// grad_x [T, K] = grad_out [T, N] W, likewise.
void linear_backward(const Weights& weight, const Tensor& grad_out, const Tensor& grad_x,
                     const Context& context, const std::optional<Lora>& lora = {});

}  // namespace mxfour
