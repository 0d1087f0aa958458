// The router, a warp for each token.
#include "core/router.h"
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 4;

struct Parameters : RouteProblem {
  bool runs_ahead;
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps) route_kernel(const __grid_constant__ Parameters p) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  if (p.is_independent && p.runs_ahead) ptx::start_next_kernel();
  if (!p.is_independent) ptx::follow_previous_kernel();
  if (token < p.tokens) TokenRouter<T, Warp>(p, token, {}).run();
  if (p.is_independent) ptx::follow_previous_kernel();
}

}  // namespace

void route(const RouteProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  stream.launch(p.is_f32 ? route_kernel<float> : route_kernel<Bf16>,
                {.x = ceil_div(p.tokens, kWarps), .threads = 32 * kWarps},
                Parameters{p, stream.runs_ahead()});
}

}  // namespace mxfour::cuda
