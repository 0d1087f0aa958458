#pragma once

#include "core/problem.h"
#include "mxfour/context.h"

namespace mxfour::cuda {

void qdq(const QdqProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
