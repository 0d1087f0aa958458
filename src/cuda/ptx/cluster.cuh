// Hopper's clusters, whose blocks reach each other's shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace mxfour::cuda::ptx {

/// Four floats to where the block with this rank has what we have at `address`. They count as bytes
/// on that block's copy of the barrier, unless it `is_own`: then they are an ordinary store, since
/// the cluster's network is slow even within a block.
__device__ __forceinline__ void send_to_block(uint32_t address, const float (&v)[4],
                                              Barrier barrier, int rank, bool is_own) {
  asm volatile(
      "{ .reg .b32 to, done; .reg .pred own; setp.ne.b32 own, %7, 0;\n"
      "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;\n"
      "@own st.shared.v4.f32 [%0], {%3, %4, %5, %6};\n"
      "@!own st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], "
      "{%3, %4, %5, %6}, [done]; }" ::"r"(address),
      "r"(barrier.address), "r"(rank), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(int{is_own})
      : "memory");
}

/// The two halves of a barrier among the cluster's threads. It orders no memory access, which would
/// cost a wait for global memory: it publishes newly initialised barriers and nothing else.
__device__ __forceinline__ void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::
                   : "memory");
}

/// For every thread that has neither arrived nor exited.
__device__ __forceinline__ void wait_for_cluster() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

}  // namespace mxfour::cuda::ptx
