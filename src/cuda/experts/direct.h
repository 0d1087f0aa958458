// The forward pass for a few tokens, without a schedule.
#pragma once

#include "cuda/runtime.h"

namespace mxfour::cuda {

/// Gives the bits that the scheduled kernels give, for a BF16 output without adapters or `saved`.
/// `x` and `activations` are scratch, with a row for each token and for each slot.
void forward_directly(const Stream& stream, ForwardProblem problem, Rows<Bf16> x,
                      Rows<Bf16> activations);

}  // namespace mxfour::cuda
