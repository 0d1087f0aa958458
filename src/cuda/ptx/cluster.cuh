// Hopper's clusters, whose blocks reach each other's shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace mxfour::cuda::ptx {

__device__ __forceinline__ uint32_t cluster_index() {
  uint32_t index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

/// This block's place in its cluster.
__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// Where the block with this rank has what we have at `address`.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ void arrive_in_block(Barrier barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier.address, rank))
               : "memory");
}

__device__ __forceinline__ float4 load_from_block(uint32_t address, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(in_block(address, rank))
               : "memory");
  return v;
}

/// Waits for every thread of the cluster that has not exited, and sees their writes to shared memory. A barrier of the usual kind would wait for global memory too.
__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// Keeps this block's shared memory alive until the others are done with it. Publishes nothing, so
/// it does not wait for stores to global memory.
__device__ __forceinline__ void outlive_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

}  // namespace mxfour::cuda::ptx
