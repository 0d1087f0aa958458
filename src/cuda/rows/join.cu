// Dense adapters' factors in the model's layout, a thread for each entry.
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ JoinProblem p) {
  const int column = blockIdx.x * kThreads + threadIdx.x;
  ptx::follow_previous_kernel();
  if (column < p.inputs + p.outputs) p.write(blockIdx.y, column);
}

}  // namespace

void join(const JoinProblem& p, Device device, const Context& context) {
  Stream(device, context)
      .launch(join_kernel,
              {.x = ceil_div(p.inputs + p.outputs, kThreads),
               .y = p.parts * p.rank,
               .threads = kThreads},
              p);
}

}  // namespace mxfour::cuda
