// Asynchronous copies between global and shared memory.
//
// Both copiers complete on a barrier, and are driven by one whole warp, with the same arguments in
// every lane. Addresses and sizes are multiples of 16.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace mxfour::cuda::ptx {

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }

/// Goes between a thread's writes to shared memory and the copy engine's use of them.
__device__ __forceinline__ void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Starts one lane's copy from shared memory to a box of a CUtensorMap, as far as that lies inside.
__device__ __forceinline__ void store_box(const void* map, int3 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}

/// Waits until this lane's store_box() calls have read their sources.
__device__ __forceinline__ void wait_for_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// How long L2 holds what is read, as `createpolicy` encodes it.
enum class Keep : uint64_t { kUsual = 0x1000000000000000, kBriefly = 0x12F0000000000000 };

/// Hopper's copy engine.
class BulkCopier {
 public:
  static constexpr int kArrivals = 1;

  __device__ __forceinline__ explicit BulkCopier(Barrier barrier) : barrier_(barrier) {}

  __device__ __forceinline__ void copy(uint32_t to, const void* from, int bytes,
                                       Keep policy = Keep::kUsual) {
    bytes_ += bytes;
    asm volatile(
        "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;\n"
        "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, "
        "[%3], %4; }" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier_.address), "l"(policy)
        : "memory");
  }

  /// A box of `bytes` at these coordinates of a CUtensorMap. What lies outside arrives as zeros.
  __device__ __forceinline__ void copy_box(uint32_t to, const void* map, int3 at, int bytes,
                                           Keep policy = Keep::kUsual) {
    bytes_ += bytes;
    asm volatile(
        "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;\n"
        "@chosen cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6; }" ::"r"(to),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier_.address), "l"(policy)
        : "memory");
  }

  /// For copies that an earlier copier started into the same stage.
  __device__ __forceinline__ void count(int bytes) { bytes_ += bytes; }

  /// Completes the barrier's phase once the copies have landed. Publishes lane 0's own stores too.
  __device__ __forceinline__ void commit() const {
    if (lane_id() == 0) arrive_expecting(barrier_, bytes_);
  }

  /// Makes newly initialised barriers visible to the copy engine.
  static __device__ __forceinline__ void publish_barriers() { publish_to_copy_engine(); }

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

  __device__ __forceinline__ void copy(uint32_t to, const void* from, int bytes, Keep = {}) const {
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

__device__ __forceinline__ void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from) : "memory");
}

__device__ __forceinline__ void prefetch_box(const void* map, int3 at) {
  asm volatile(
      "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;\n"
      "@chosen cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}]; }" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// One lane's 16 bytes, of which the first `bytes` are read and the rest are zero. They belong to
/// the next group. With `kReused` they pass through L1.
template <bool kReused>
__device__ __forceinline__ void copy_own(uint32_t to, const void* from, int bytes) {
  if constexpr (kReused) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
  }
}

/// Likewise four bytes, or zeros.
__device__ __forceinline__ void copy_word(uint32_t to, const void* from, bool exists = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void close_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this lane's groups but the last few.
template <int kPending>
__device__ __forceinline__ void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace mxfour::cuda::ptx
