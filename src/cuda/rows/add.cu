// A branch joins the residual stream where no norm follows to do that.
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 8;

__global__ void __launch_bounds__(kThreads) add_kernel(const AddProblem p) {
  using Row = Values<Bf16, kWidth>;
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
  ptx::follow_previous_kernel();
  if (at >= p.count) return;
  with_branch(p.x == nullptr ? Row{} : Row::at(p.x + at, 0), Row::at(p.branch + at, 0), p.scale)
      .store(p.out + at, 0);
}

}  // namespace

void add(const AddProblem& p, Device device, const Context& context) {
  Stream(device, context)
      .launch(add_kernel, {.x = ceil_div(p.count, kThreads * kWidth), .threads = kThreads}, p);
}

}  // namespace mxfour::cuda
