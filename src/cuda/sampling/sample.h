#pragma once

#include "core/score_problem.h"

namespace mxfour::cuda {

void score(const ScoreProblem& problem, Device device, const Context& context);
void sample(const SampleProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
