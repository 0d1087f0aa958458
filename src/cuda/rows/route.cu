// The router, a warp for each token.
#include "core/router.h"
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 4;

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    route_kernel(const __grid_constant__ RouteProblem p) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  ptx::follow_previous_kernel();
  if (token < p.tokens) TokenRouter<T, Warp>(p, token, {}).run();
}

}  // namespace

void route(const RouteProblem& p, Device device, const Context& context) {
  Stream(device, context)
      .launch(p.is_f32 ? route_kernel<float> : route_kernel<Bf16>,
              {.x = ceil_div(p.tokens, kWarps), .threads = 32 * kWarps}, p);
}

}  // namespace mxfour::cuda
