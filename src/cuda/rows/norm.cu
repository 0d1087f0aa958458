// RMSNorm and its gradient, a block for each row.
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
  const T* x = static_cast<const T*>(p.x) + first;
  T* sums = static_cast<T*>(p.branch == nullptr ? p.x : p.sum) + first;
  T* out = static_cast<T*>(p.out) + first;
  const auto summed = [&](int column) {
    const Row values = Row::at(x, column);
    if (p.branch == nullptr) return values;
    const Row sum = with_branch(values, Row::at(static_cast<const T*>(p.branch) + first, column),
                                p.branch_scale);
    sum.store(sums, column);
    return sum;
  };
  const int own = threadIdx.x * kWidth;
  const bool has_own = own < p.columns;
  Values<float, kWidth> gains{};
  if (p.runs_ahead) ptx::start_next_kernel();
  if (p.runs_ahead && has_own) gains = gains_at<kWidth>(p.gain, own);
  ptx::follow_previous_kernel();

  if (p.columns <= blockDim.x * kWidth) {  // the row stays in registers
    if (!p.runs_ahead && has_own) gains = gains_at<kWidth>(p.gain, own);
    const Row values = has_own ? summed(own) : Row{};
    const float factor = inverse_rms(sum_over_block(values.dot(values, 0)), p.columns, p.eps);
    if (has_own) normalised(values, factor, p.gain, gains).store(out, own);
    return;
  }
  float squares = 0;
  for_own_columns<kWidth>(p.columns, [&](int column) {
    const Row values = summed(column);
    squares = values.dot(values, squares);
  });
  normalise<T, kWidth>(sums, p.columns, squares, p.gain, p.eps, out);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads) norm_backward_kernel(const Parameters p) {
  using Row = Values<T, kWidth>;
  using Floats = Values<float, kWidth>;
  const int64_t first = int64_t{blockIdx.x} * p.columns;
  const T* x = static_cast<const T*>(p.x) + first;
  const auto if_any = [&](const void* rows, int column) {
    return rows == nullptr ? Row{} : Row::at(static_cast<const T*>(rows) + first, column);
  };
  const auto grads_at = [&](int column) {
    const Row given = Row::at(static_cast<const T*>(p.grad_out) + first, column);
    const Row more = if_any(p.more_grad_out, column);
    Floats grads = gains_at<kWidth>(p.gain, column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) grads.items[i] *= given[i] + more[i];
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
    if_any(p.residual, column).add_to(sums, 1);
    grads_at(column).add_to(sums, factor);
    Row::at(x, column).add_to(sums, -slope * factor);
    Row::of(sums).store(static_cast<T*>(p.out) + first, column);
  });
}

}  // namespace

void norm(const NormProblem& p, Device device, const Context& context) {
  with_width(p.is_f32, p.columns,
             {p.x, p.gain.data, p.branch, p.sum, p.grad_out, p.out, p.more_grad_out, p.residual},
             [&]<class T, int kWidth>() {
               const Stream stream(device, context);
               stream.launch(
                   p.grad_out == nullptr ? norm_kernel<T, kWidth> : norm_backward_kernel<T, kWidth>,
                   {.x = p.rows, .threads = row_threads(p.columns, kWidth)},
                   Parameters{p, stream.runs_ahead()});
             });
}

}  // namespace mxfour::cuda
