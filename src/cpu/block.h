// The expert block and the plain linear. See core/backend.h.
#pragma once

#include "core/problem.h"
#include "mxfour/context.h"

namespace mxfour::cpu {

int64_t workspace_bytes(const BlockShape& shape, int64_t slots, bool backward);
int64_t saved_bytes(const BlockShape& shape, int64_t slots);
void forward(const ForwardProblem& problem, Device device, const Context& context);
void backward(const BackwardProblem& problem, Device device, const Context& context);

int64_t linear_workspace_bytes(const MatrixShape& shape, int64_t tokens, int rank);
void linear(const LinearProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cpu
