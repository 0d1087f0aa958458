#pragma once

#include "core/sample_problem.h"

namespace mxfour::cuda {

void sample(const SampleProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
