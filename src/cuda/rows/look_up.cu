// Rows of a table, a block for each.
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

__global__ void __launch_bounds__(kMaxRowThreads)
    look_up_kernel(const __grid_constant__ LookUpProblem p) {
  using Row = Values<Bf16, 8>;
  ptx::follow_previous_kernel();
  const Bf16* source = p.source(blockIdx.x);
  for_own_columns<8>(p.columns, [&](int column) {
    const Row values = Row::at(source, column);
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = values[i] * p.multiplier;
    Row::of(scaled).store(p.out + int64_t{blockIdx.x} * p.columns, column);
  });
  for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) p.write_turn(blockIdx.x, pair);
}

}  // namespace

void look_up(const LookUpProblem& p, Device device, const Context& context) {
  Stream(device, context)
      .launch(look_up_kernel, {.x = p.rows, .threads = row_threads(std::max(p.columns, 1), 8)}, p);
}

}  // namespace mxfour::cuda
