#include "cuda/ptx/barrier.cuh"
#include "cuda/qdq.cuh"
#include "cuda/qdq.h"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = kThreads * 8;

struct Parameters : QdqProblem {
  bool runs_ahead;
};

__global__ void __launch_bounds__(kThreads) qdq_kernel(const Parameters p) {
  if (p.runs_ahead) ptx::start_next_kernel();
  ptx::follow_previous_kernel();
  const int column = blockIdx.y * kColumns + threadIdx.x * 8;
  const bool inside = column < p.columns;
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const uint4 values = inside ? *reinterpret_cast<const uint4*>(p.in[row] + column) : uint4{};
    const QdqScale scale(largest_across(largest_of(values), p.block / 8));
    if (inside) *reinterpret_cast<uint4*>(p.out[row] + column) = apply(scale, values);
  }
}

}  // namespace

void quantize_rows(const Stream& stream, const QdqProblem& problem) {
  const int64_t blocks = problem.rows < 65536 ? problem.rows : 65536;
  stream.launch(qdq_kernel,
                {.x = blocks, .y = ceil_div(problem.columns, kColumns), .threads = kThreads},
                Parameters{problem, stream.runs_ahead()});
}

void qdq(const QdqProblem& problem, Device device, const Context& context) {
  quantize_rows({device, context}, problem);
}

}  // namespace mxfour::cuda
