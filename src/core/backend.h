#pragma once

#include <string>
#include <vector>

#include "core/dense_problem.h"
#include "core/mhc_problem.h"
#include "core/model_problems.h"
#include "core/problem.h"
#include "core/runtime.h"
#include "core/tasks.h"
#include "mxfour/context.h"

namespace mxfour {

template <class Problem>
using Launcher = void (*)(const Problem&, Device, const Context&);

/// What the CPU and CUDA each provide. A call's workspace is at least the size asked for here, its
/// `context.kernels` is one of kernels(), and it has at least one token.
struct Backend {
  std::vector<std::string> (*kernels)(Device);

  int64_t (*workspace_bytes)(const BlockShape&, int64_t slots, bool backward);
  int64_t (*saved_bytes)(const BlockShape&, int64_t slots);
  Launcher<ForwardProblem> forward;
  Launcher<BackwardProblem> backward;

  int64_t (*linear_workspace_bytes)(const MatrixShape&, int64_t tokens, int rank);
  Launcher<LinearProblem> linear;

  int64_t (*dense_workspace_bytes)(int64_t rows, int64_t columns);
  Launcher<DenseProblem> dense;
  Launcher<TransposeProblem> transpose;
  /// Whether `dense` takes DenseFormat::kTransposed with these kernels.
  bool (*reads_transposed)(const std::string& kernels);

  int (*slices)(int columns);
  Launcher<ProjectProblem> project;
  Launcher<MixProblem> mix;
  Launcher<BlendProblem> blend;
  Launcher<InputGradientProblem> input_gradient;

  Launcher<AttentionProblem> attend;
  Launcher<AttentionGradientProblem> attend_backward;
  Launcher<ContextProblem> store_context;
  Launcher<sparse::Problem> sparse_store;
  Launcher<sparse::Choice> sparse_choose;
  Launcher<sparse::Problem> sparse_attend;
  Launcher<Tasks> run;
  Launcher<SampleProblem> sample;
  Launcher<ScoreProblem> score;
  Launcher<LookUpProblem> look_up;
  Launcher<ExpandProblem> expand;
  Launcher<JoinProblem> join;
  Launcher<AddProblem> add;
  Launcher<ChecksumProblem> checksum;

  Launcher<NormProblem> norm;
  Launcher<RopeProblem> rope;
  Launcher<RouteProblem> route;
  /// Returns false, having done nothing, where the three ops are as fast.
  bool (*norm_and_route)(const NormAndRouteProblem&, Device, const Context&);
  Launcher<QdqProblem> qdq;

  void (*clear)(std::span<float>, Device, const Context&);

  const Runtime* runtime;
};

namespace cpu {
const Backend& backend();
}

namespace cuda {
const Backend& backend();
}

}  // namespace mxfour
