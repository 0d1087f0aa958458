#pragma once

#include "core/mhc_problem.h"

namespace mxfour::cpu {

int slices(int columns);
void project(const ProjectProblem& problem, Device device, const Context& context);
void mix(const MixProblem& problem, Device device, const Context& context);
void blend(const BlendProblem& problem, Device device, const Context& context);
void input_gradient(const InputGradientProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cpu
