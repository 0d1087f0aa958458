// The sparse product with mma.sync, in 89 KiB of shared memory. Hopper takes it for a few tokens.
#include "cuda/sparse/attend.cuh"

namespace mxfour::cuda {
namespace {

struct Products {
  static constexpr int kHeads = 16;
  static constexpr bool kIsAsynchronous = false;

  static __device__ __forceinline__ void begin() {}

  template <int kSteps, bool kTransposed>
  static __device__ __forceinline__ void add(float (&sums)[2][4], SharedOperand a,
                                             SharedOperand b) {
    const uint32_t matrix = ptx::lane_id() / 8;
    const uint32_t row = ptx::lane_id() % 8 * 16;
    a.address += (threadIdx.x / 32 % 4 * 2 + matrix % 2) * a.across + matrix / 2 * a.along + row;
    b.address += matrix / 2 * b.across + matrix % 2 * b.along + row;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t left[4];
      uint32_t right[4];
      ptx::load_matrices<kTransposed>(a.address + 2 * step * a.along, left);
      ptx::load_matrices<false>(b.address + 2 * step * b.along, right);
      ptx::mma(sums[0], left, right[0], right[1]);
      ptx::mma(sums[1], left, right[2], right[3]);
    }
  }

  template <class Meanwhile>
  static __device__ __forceinline__ void finish(const Meanwhile& meanwhile) {
    meanwhile();
  }
};

}  // namespace

void launch_sparse_mma(const Stream& stream, const sparse::Problem& problem) {
  launch_sparse<Products>(stream, problem);
}

}  // namespace mxfour::cuda
