#pragma once

#include "core/row_problems.h"

namespace mxfour::cpu {

void norm(const NormProblem& problem, Device device, const Context& context);
void rope(const RopeProblem& problem, Device device, const Context& context);
void route(const RouteProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cpu
