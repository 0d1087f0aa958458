// The forward pass for a few tokens, without a schedule.
#pragma once

#include "cuda/runtime.h"

namespace mxfour::cuda {

/// Has a row for each slot, except that `x` needs one only for each token.
struct DirectScratch {
  Rows<Bf16> x;
  Rows<Bf16> activations;
  Rows<float> gate_up_low;  // whole slabs
  Rows<float> down_low;
};

/// Gives the bits that the scheduled kernels give, for a BF16 output without `saved`.
void forward_directly(const Stream& stream, ForwardProblem problem, const DirectScratch& scratch);

struct DirectShrink {
  Slots slots;
  Rows<const Bf16> in;
  int slots_per_row;
  Update update;
  Rows<float> low;
  bool knows_routing;  // before the previous kernel has ended
};

/// low = in . A^T for each local slot.
void shrink_directly(const Stream& stream, const DirectShrink& parameters);

}  // namespace mxfour::cuda
