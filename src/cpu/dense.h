#pragma once

#include "core/dense_problem.h"
#include "mxfour/context.h"

namespace mxfour::cpu {

int64_t dense_workspace_bytes(int64_t rows, int64_t columns);
void dense(const DenseProblem& problem, Device device, const Context& context);
void transpose(const TransposeProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cpu
