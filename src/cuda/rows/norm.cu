// RMSNorm and its gradient, a block for each row.
#include "cuda/ptx/copy.cuh"
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

struct Parameters : NormProblem {
  bool runs_ahead;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads) norm_kernel(const Parameters p) {
  using Row = Values<T, kWidth>;
  const int64_t first = int64_t{blockIdx.x} * p.columns;
  T* x = static_cast<T*>(p.x) + first;
  if (p.runs_ahead) ptx::start_next_kernel();
  if (blockIdx.x == 0 && p.gain != nullptr)
    for_own_columns<kWidth>(p.columns, [&](int column) { ptx::prefetch_line(p.gain + column); });
  ptx::follow_previous_kernel();

  float squares = 0;
  for_own_columns<kWidth>(p.columns, [&](int column) {
    Row values = Row::at(x, column);
    if (p.branch != nullptr) {
      float sums[kWidth] = {};
      Row::at(static_cast<const T*>(p.branch) + first, column).add_to(sums, 1);
      values.add_to(sums, 1);
      values = Row::of(sums);
      values.store(x, column);
    }
    squares = values.dot(values, squares);
  });
  normalise<T, kWidth>(x, p.columns, squares, p.gain, p.eps, static_cast<T*>(p.out) + first);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads) norm_backward_kernel(const Parameters p) {
  using Row = Values<T, kWidth>;
  using Floats = Values<float, kWidth>;
  const int64_t first = int64_t{blockIdx.x} * p.columns;
  const T* x = static_cast<const T*>(p.x) + first;
  const auto grads_at = [&](int column) {
    const Row given = Row::at(static_cast<const T*>(p.grad_out) + first, column);
    Floats grads = p.gain == nullptr ? Floats{} : Floats::at(p.gain, column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) grads.items[i] = (p.gain == nullptr ? 1 : grads[i]) * given[i];
    return grads;
  };
  ptx::follow_previous_kernel();

  float squares = 0;
  float along = 0;
  for_own_columns<kWidth>(p.columns, [&](int column) {
    const Row values = Row::at(x, column);
    squares = values.dot(values, squares);
    along = values.dot(grads_at(column), along);
  });
  const float factor = inverse_rms(sum_over_block(squares), p.columns, p.eps);
  __syncthreads();
  const float slope = sum_over_block(along) * factor * factor / p.columns;
  for_own_columns<kWidth>(p.columns, [&](int column) {
    float sums[kWidth] = {};
    grads_at(column).add_to(sums, factor);
    Row::at(x, column).add_to(sums, -slope * factor);
    Row::of(sums).store(static_cast<T*>(p.out) + first, column);
  });
}

}  // namespace

void norm(const NormProblem& p, Device device, const Context& context) {
  with_width(p.is_f32, p.columns, {p.x, p.gain, p.branch, p.grad_out, p.out},
             [&]<class T, int kWidth>() {
               const Stream stream(device, context);
               stream.launch(
                   p.grad_out == nullptr ? norm_kernel<T, kWidth> : norm_backward_kernel<T, kWidth>,
                   {.x = p.rows, .threads = row_threads(p.columns, kWidth)},
                   Parameters{p, stream.runs_ahead()});
             });
}

}  // namespace mxfour::cuda
