#pragma once

#include "mxfour/context.h"
#include "mxfour/tensor.h"

namespace mxfour {

/// How a block's scale follows from its largest magnitude m.
enum class ScaleRule {
  kLeastError,  ///< The scale with the least squared error.
  kOcp,         ///< 2^(floor(log2 m) - 2), as in OCP MX 1.0. Magnitudes above 6 saturate.
  kCeiling,     ///< 2^ceil(log2(m / 6)). Nothing saturates.
};

/// Rounds finite `values` [N, K] (BF16 or FP32) to MXFP4, ties to even: `codes` [N, K/2], low
/// nibble first, and `scales` [N, K/32]. Values that are already MXFP4 are kept. Host only.
void quantize(const Tensor& values, ScaleRule rule, const Tensor& codes, const Tensor& scales,
              const Threads& threads = {});

/// Decodes MXFP4 into `values` [N, K] (BF16 or FP32), exactly. Host only.
void dequantize(const Tensor& codes, const Tensor& scales, const Tensor& values,
                const Threads& threads = {});

/// DeepSeek's activation quantisation: rounds each `block` (32, 64 or 128) of a row of BF16
/// `x` [T, K] to E4M3 under a power-of-two scale, and back. K is a multiple of 32, and a shorter
/// last block has its own scale. A block with an infinity or a NaN becomes all NaN.
void qdq(const Tensor& x, int64_t block, const Tensor& out, const Context& context);

}  // namespace mxfour
