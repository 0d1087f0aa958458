#pragma once

#include "core/attention_problem.h"
#include "core/sample_problem.h"
#include "mxfour/context.h"

namespace mxfour::cuda {

void attend(const AttentionProblem& problem, Device device, const Context& context);
void sample(const SampleProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
