#pragma once

#include <string>
#include <vector>

#include "core/dense_problem.h"
#include "core/mhc_problem.h"
#include "core/problem.h"
#include "mxfour/context.h"

namespace mxfour {

/// What the CPU and CUDA each provide. A call's workspace is at least the size asked for here, its
/// `context.kernels` is one of kernels(), and it has at least one token.
struct Backend {
  std::vector<std::string> (*kernels)(Device);

  int64_t (*workspace_bytes)(const BlockShape&, int64_t slots, bool backward);
  int64_t (*saved_bytes)(const BlockShape&, int64_t slots);
  void (*forward)(const ForwardProblem&, Device, const Context&);
  void (*backward)(const BackwardProblem&, Device, const Context&);

  int64_t (*linear_workspace_bytes)(const MatrixShape&, int64_t tokens, int rank);
  void (*linear)(const LinearProblem&, Device, const Context&);

  int64_t (*dense_workspace_bytes)(int64_t rows, int64_t columns);
  void (*dense)(const DenseProblem&, Device, const Context&);
  void (*transpose)(const TransposeProblem&, Device, const Context&);

  void (*mix)(const MixProblem&, Device, const Context&);
  void (*blend)(const BlendProblem&, Device, const Context&);
  void (*input_gradient)(const InputGradientProblem&, Device, const Context&);

  void (*qdq)(const QdqProblem&, Device, const Context&);

  void (*clear)(std::span<float>, Device, const Context&);
};

namespace cpu {
const Backend& backend();
}

namespace cuda {
const Backend& backend();
}

}  // namespace mxfour
