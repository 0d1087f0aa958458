// Decodes and transposes part of a weight, for the backward pass.
#include "cuda/dense/dense.h"
#include "cuda/ptx/barrier.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;

template <DenseFormat kFormat>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const TransposeProblem p) {
  __shared__ float square[kSide][kSide + 1];
  const int across = ceil_div(p.count, kSide);
  const int group = blockIdx.x / across;
  const int first_column = blockIdx.x % across * kSide;
  const int first_row = blockIdx.y * kSide;
  const int fast = threadIdx.x % kSide;
  ptx::follow_previous_kernel();

  const int column = p.first + min(first_column + fast, p.count - 1);
#pragma unroll
  for (int i = 0; i < kSide; i += kThreads / kSide) {
    const int slow = i + threadIdx.x / kSide;
    square[slow][fast] =
        p.weight.at(kFormat, group, min(first_row + slow, p.weight.rows - 1), column);
  }
  __syncthreads();
  if (first_row + fast >= p.weight.rows) return;
  for (int slow = threadIdx.x / kSide; slow < min(kSide, p.count - first_column);
       slow += kThreads / kSide) {
    if (p.out_is_f32) {
      p.out.row<float>(group, first_column + slow)[first_row + fast] = square[fast][slow];
    } else {
      p.out.row<Bf16>(group, first_column + slow)[first_row + fast] = to_bf16(square[fast][slow]);
    }
  }
}

}  // namespace

void transpose(const TransposeProblem& problem, Device device, const Context& context) {
  using enum DenseFormat;
  dispatch<kBf16, kF32, kFp8>(
      problem.format, [&]<auto kFormat>() {
        Stream(device, context)
            .launch(transpose_kernel<kFormat>,
                    {.x = int64_t{problem.groups} * ceil_div(problem.count, kSide),
                     .y = ceil_div(problem.weight.rows, kSide),
                     .threads = kThreads},
                    problem);
        return true;
      });
}

}  // namespace mxfour::cuda
