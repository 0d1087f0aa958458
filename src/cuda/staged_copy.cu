// Small copies to and from pinned memory. Between two kernels, a third starts sooner than the copy
// engine would.
#include <algorithm>

#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime.h"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 256;

struct Parameters {
  uint2* to;
  const uint2* from;
  int64_t count;
};

__global__ void __launch_bounds__(kThreads) staged_copy_kernel(const Parameters p) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::follow_previous_kernel();
  if (at < p.count) p.to[at] = __ldcv(p.from + at);
}

}  // namespace

void copy_staged(void* to, const void* from, int64_t bytes, Device device, const Context& context) {
  const int64_t count = ceil_div(bytes, sizeof(uint2));
  Stream(device, context)
      .launch(staged_copy_kernel,
              {.x = std::max<int64_t>(1, ceil_div(count, kThreads)),
               .threads = kThreads,
               .may_overlap = false},
              Parameters{static_cast<uint2*>(to), static_cast<const uint2*>(from), count});
}

}  // namespace mxfour::cuda
