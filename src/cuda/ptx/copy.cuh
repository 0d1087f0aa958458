// Asynchronous copies from global to shared memory that complete on a barrier.
//
// Both copiers are driven by one whole warp, with the same arguments in every lane. Addresses and
// sizes are multiples of 16.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace mxfour::cuda::ptx {

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }

/// Hopper's copy engine.
class BulkCopier {
 public:
  static constexpr int kArrivals = 1;

  __device__ __forceinline__ explicit BulkCopier(Barrier barrier) : barrier_(barrier) {}

  __device__ __forceinline__ void copy(uint32_t to, const void* from, int bytes) {
    bytes_ += bytes;
    // Under any other condition than `elect`, ptxas wraps the copy in a loop over the lanes.
    asm volatile(
        "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;\n"
        "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
        "[%3]; }" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier_.address)
        : "memory");
  }

  /// Completes the barrier's phase once the copies have landed. Publishes lane 0's own stores too.
  __device__ __forceinline__ void commit() const {
    if (lane_id() != 0) return;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier_.address),
                 "r"(bytes_)
                 : "memory");
  }

  /// Makes newly initialised barriers visible to the copy engine.
  static __device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  static __device__ __forceinline__ void drain() {}

 private:
  Barrier barrier_;
  int bytes_ = 0;
};

/// SM80's copies of 16 bytes a lane.
class LaneCopier {
 public:
  static constexpr int kArrivals = 33;

  __device__ __forceinline__ explicit LaneCopier(Barrier barrier) : barrier_(barrier) {}

  __device__ __forceinline__ void copy(uint32_t to, const void* from, int bytes) const {
#pragma unroll 4
    for (int at = lane_id() * 16; at < bytes; at += 32 * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at),
                   "l"(static_cast<const char*>(from) + at)
                   : "memory");
    }
    __syncwarp();
  }

  __device__ __forceinline__ void commit() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier_.address)
                 : "memory");
    if (lane_id() == 0) barrier_.arrive();
  }

  static __device__ __forceinline__ void publish_barriers() {}

  /// A thread must outlive its copies.
  static __device__ __forceinline__ void drain() {
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  Barrier barrier_;
};

/// Asks for a range to be brought into L2. Does nothing before Hopper.
__device__ __forceinline__ void prefetch([[maybe_unused]] const void* from,
                                         [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

}  // namespace mxfour::cuda::ptx
