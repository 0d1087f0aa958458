// Barriers within a thread block, and ordering between kernels.
#pragma once

#include <cstdint>

namespace mxfour::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// True in one lane of a whole warp. Under any other condition, ptxas wraps the instructions that
/// take uniform registers in a loop over the lanes.
__device__ __forceinline__ bool is_elected() {
#if __CUDA_ARCH__ >= 900
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
#else
  return threadIdx.x % 32 == 0;
#endif
}

/// A value that all lanes have, as one that the compiler knows to be uniform and cannot recompute.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(~0U, value, 0);
}

/// Keeps ptxas from moving instructions across this point: a branch that is never taken ends the
/// basic block.
__device__ __forceinline__ void keep_order() {
  asm volatile(
      "{ .reg .pred never; setp.eq.u32 never, %0, 65535;\n"
      "again: @never nanosleep.u32 0; @never bra.uni again; }" ::"r"(blockIdx.z)
      : "memory");
}

/// An mbarrier, by its shared-memory address.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }

  /// Returns once the phase with this parity has completed.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done nanosleep.u32 32;\n"  // test_wait does not yield the scheduler by itself
#endif
        "@!done bra retry; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// On Hopper: arrives, and holds the phase open until so many more bytes have landed.
__device__ __forceinline__ void arrive_expecting(Barrier barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address),
               "r"(bytes)
               : "memory");
}

/// __syncthreads() for the block's first kThreads threads only.
template <int kThreads>
__device__ __forceinline__ void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// __syncthreads() for one of the block's warp groups.
__device__ __forceinline__ void sync_group(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + group) : "memory");
}

/// True for the last of `count` threads on the card, which then sees what the others had written.
/// The counter starts at 0, and is 0 again afterwards.
__device__ __forceinline__ bool count_arrival(uint32_t* counter, uint32_t count) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

/// Adds one to a counter, after all that this thread has written or has seen written.
__device__ __forceinline__ void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// Waits for so many count_up() calls. On Hopper, the copy engine then sees what came before them.
__device__ __forceinline__ void wait_for_count(const int* counter, int count) {
  for (int seen;; __nanosleep(200)) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen >= count) break;
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

/// Warp groups that take turns: each waits for its own, which the one before it passes on.
__device__ __forceinline__ void wait_for_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(8 + group) : "memory");
}

__device__ __forceinline__ void pass_turn(int to_group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(8 + to_group) : "memory");
}

/// Waits until the previous kernel's writes are visible, then lets the next kernel start.
///
/// On Hopper our kernels start while their predecessor still runs. As each of them calls this, the
/// code before the call may read whatever was written two or more kernels ago, and nothing newer.
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Before follow_previous_kernel(), in a kernel too short for the next one to get ready in. That
/// breaks the rule above, so it is only for Overlap::kRunAhead.
__device__ __forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace mxfour::cuda::ptx
