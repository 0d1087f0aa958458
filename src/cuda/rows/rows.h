#pragma once

#include "core/model_problems.h"
#include "core/row_problems.h"
#include "core/tasks.h"

namespace mxfour::cuda {

void norm(const NormProblem& problem, Device device, const Context& context);
void rope(const RopeProblem& problem, Device device, const Context& context);
void route(const RouteProblem& problem, Device device, const Context& context);
bool norm_and_route(const NormAndRouteProblem& problem, Device device, const Context& context);
void look_up(const LookUpProblem& problem, Device device, const Context& context);
void expand(const ExpandProblem& problem, Device device, const Context& context);
void join(const JoinProblem& problem, Device device, const Context& context);
void add(const AddProblem& problem, Device device, const Context& context);
void run_tasks(const Tasks& tasks, Device device, const Context& context);
void checksum(const ChecksumProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cuda
