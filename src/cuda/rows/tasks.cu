// The steps of core/tasks.h, a warp for each task.
#include "cuda/ptx/barrier.cuh"
#include "cuda/reduce.cuh"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 4;

template <class Step>
struct Parameters {
  Step step;
  bool runs_ahead;
};

template <class Step>
__global__ void __launch_bounds__(32 * kWarps)
    tasks_kernel(const __grid_constant__ Parameters<Step> p) {
  const int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (p.runs_ahead) ptx::start_next_kernel();
  ptx::follow_previous_kernel();
  if (task < p.step.tasks()) p.step.run(Warp{}, task);
}

}  // namespace

void run_tasks(const Tasks& tasks, Device device, const Context& context) {
  const Stream stream(device, context);
  const auto launch = [&]<class Step>(const Step& step) {
    stream.launch(tasks_kernel<Step>, {.x = ceil_div(step.tasks(), kWarps), .threads = 32 * kWarps},
                  Parameters<Step>{step, stream.runs_ahead()});
  };
  std::visit(launch, tasks);
}

}  // namespace mxfour::cuda
