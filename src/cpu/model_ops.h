#pragma once

#include "core/model_problems.h"
#include "core/tasks.h"

namespace mxfour::cpu {

void attend(const AttentionProblem& problem, Device device, const Context& context);
void attend_backward(const AttentionGradientProblem& problem, Device device,
                     const Context& context);
void store_context(const ContextProblem& problem, Device device, const Context& context);
void sparse_store(const sparse::Problem& problem, Device device, const Context& context);
void sparse_choose(const sparse::Choice& choice, Device device, const Context& context);
void sparse_attend(const sparse::Problem& problem, Device device, const Context& context);
void run_tasks(const Tasks& tasks, Device device, const Context& context);
void score(const ScoreProblem& problem, Device device, const Context& context);
void sample(const SampleProblem& problem, Device device, const Context& context);
void look_up(const LookUpProblem& problem, Device device, const Context& context);
void expand(const ExpandProblem& problem, Device device, const Context& context);
void join(const JoinProblem& problem, Device device, const Context& context);
void add(const AddProblem& problem, Device device, const Context& context);
void checksum(const ChecksumProblem& problem, Device device, const Context& context);

}  // namespace mxfour::cpu
