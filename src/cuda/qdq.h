#pragma once

#include "cuda/runtime.h"

namespace mxfour::cuda {

/// As one step of another op. It may work in place.
void quantize_rows(const Stream& stream, const QdqProblem& problem);

void qdq(const QdqProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
