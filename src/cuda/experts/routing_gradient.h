#pragma once

#include "cuda/experts/schedule.h"

namespace mxfour::cuda {

struct RoutingGradient {
  Slots slots;
  Schedule schedule;
  const float* partials;  // [octets][strips][8], as GateUpGradient leaves them
  int strips;             // 0 if the weights took no part
  const float* bias;      // the down projection's, if the weights multiplied it
  Rows<const Bf16> grad_out;
  int hidden;
  float* out;
};

/// The gradient of each slot's weight: its partial sums, plus grad_out . bias, in a fixed order.
void routing_gradient(const Stream& stream, const RoutingGradient& parameters);

}  // namespace mxfour::cuda
