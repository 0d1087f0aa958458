// The sparse product with wgmma. The next tile is decoded while the scores' product runs.
#include "cuda/sparse/attend.cuh"

namespace mxfour::cuda {
namespace {

struct Products {
  static constexpr int kHeads = 64;
  static constexpr bool kIsAsynchronous = true;

  static __device__ __forceinline__ void begin() { ptx::wgmma_fence(); }

  template <int kSteps, bool kTransposed>
  static __device__ __forceinline__ void add(float (&sums)[8][4], SharedOperand a,
                                             SharedOperand b) {
    const uint64_t left = ptx::describe(a.address, a.along, a.across);
    const uint64_t right = ptx::describe(b.address, b.along, b.across);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::wgmma<8, kTransposed>(sums, left + step * a.along / 8, right + step * b.along / 8);
  }

  template <class Meanwhile>
  static __device__ __forceinline__ void finish(const Meanwhile& meanwhile) {
    ptx::wgmma_commit();
    meanwhile();
    ptx::wgmma_wait();
  }
};

}  // namespace

void launch_sparse_sm90(const Stream& stream, const sparse::Problem& problem) {
  launch_sparse<Products>(stream, problem);
}

}  // namespace mxfour::cuda
