// RoPE, a block for each token, whose heads share its sines and cosines.
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads) rope_kernel(const RopeProblem p) {
  using Row = Values<T, kWidth>;
  extern __shared__ RopeProblem::Turn turns[];
  const int64_t token = blockIdx.x;
  const T* x = static_cast<const T*>(p.x) + token * p.heads * p.size;
  T* out = static_cast<T*>(p.out) + token * p.heads * p.size;
  ptx::follow_previous_kernel();
  for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x)
    turns[pair] = p.turn(token, pair);
  __syncthreads();

  for_own_columns<kWidth>(p.heads * p.size, [&](int at) {
    const int column = at % p.size;
    if (column + kWidth <= p.size - 2 * p.pairs) return Row::at(x, at).store(out, at);
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = p.turned(x + at - column, turns, column + i);
    Row::of(values).store(out, at);
  });
}

}  // namespace

void rope(const RopeProblem& p, Device device, const Context& context) {
  with_width(p.is_f32, p.size, {p.x, p.out}, [&]<class T, int kWidth>() {
    Stream(device, context)
        .launch(rope_kernel<T, kWidth>,
                {.x = p.tokens,
                 .threads = row_threads(p.heads * p.size, kWidth),
                 .shared_bytes = p.pairs * static_cast<int>(sizeof(RopeProblem::Turn))},
                p);
  });
}

}  // namespace mxfour::cuda
