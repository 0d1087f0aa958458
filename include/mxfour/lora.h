#pragma once

#include "mxfour/tensor.h"

namespace mxfour {

/// A low-rank update of each of E matrices [N, K], which then act as W + B A. The update joins the
/// product's FP32 sums before any rounding. Fold the adapter's scale into either factor.
///
/// Both factors are contiguous and start on 16-byte boundaries.
struct Lora {
  static constexpr int kMaxRank = 256;

  Tensor a;  ///< FP32 [E, rank, K]
  Tensor b;  ///< FP32 [E, rank, N]: the transpose of B
};

}  // namespace mxfour
