#pragma once

#include "core/mhc_problem.h"

namespace mxfour::cuda {

int slices(int columns);
void project(const ProjectProblem& problem, Device device, const Context& context);

/// A blend and its `next` in one pass. False, having done nothing, if its layout has no such
/// kernel.
bool expand_and_project(const BlendProblem& problem, Device device, const Context& context);

void mix(const MixProblem& problem, Device device, const Context& context);
void blend(const BlendProblem& problem, Device device, const Context& context);
void input_gradient(const InputGradientProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
