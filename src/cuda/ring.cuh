// The ring of shared-memory stages between a block's producer warp and its consumers.
#pragma once

#include "cuda/plan/kernels.h"
#include "cuda/ptx/copy.cuh"

namespace mxfour::cuda {

/// Every thread has its own Ring, and all of them step through the stages in the same order.
class Ring {
 public:
  /// For each stage, whether it is full and whether it is empty.
  template <int kStages>
  using BarriersFor = uint64_t[kStages][2];
  using Barriers = BarriersFor<kMaxStages>;

  /// Takes the shared-memory addresses of its Barriers and of its stages.
  __device__ __forceinline__ Ring(uint32_t barriers, uint32_t memory, int stages, int stage_bytes)
      : barriers_(barriers), memory_(memory), stages_(stages), stage_bytes_(stage_bytes) {}

  /// Called by the whole block. One warp `prepares` each of its rings.
  template <class Copier, int kStages = kMaxStages>
  __device__ __forceinline__ void init(bool prepares, int consumer_warps) const {
    if (prepares && ptx::is_elected()) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        full(stage).init(Copier::kArrivals);
        empty(stage).init(consumer_warps);
      }
      Copier::publish_barriers();
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ int stage() const { return stage_; }
  [[nodiscard]] __device__ __forceinline__ uint32_t address() const {
    return memory_ + stage_ * stage_bytes_;
  }

  /// The producer waits for the stage to be free, fills it through the copier, and publishes it.
  template <class Copier>
  [[nodiscard]] __device__ __forceinline__ Copier acquire() const {
    empty(stage_).wait(parity_ ^ 1);
    __syncwarp();  // no lane may still be waiting when the stage comes round again
    return Copier(full(stage_));
  }

  template <class Copier>
  __device__ __forceinline__ void publish(const Copier& copier) {
    copier.commit();
    advance();
  }

  /// A consumer warp waits for the stage to be full, reads it, and releases it.
  __device__ __forceinline__ void wait() const { full(stage_).wait(parity_); }

  __device__ __forceinline__ void release() { release(leave()); }

  /// Moves on from a stage that is still being read, and returns it for a later release.
  __device__ __forceinline__ int leave() {
    const int stage = stage_;
    advance();
    return stage;
  }

  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (ptx::lane_id() == 0) empty(stage).arrive();
  }

 private:
  __device__ __forceinline__ ptx::Barrier full(int stage) const { return {barriers_ + stage * 16}; }
  __device__ __forceinline__ ptx::Barrier empty(int stage) const {
    return {full(stage).address + 8};
  }

  __device__ __forceinline__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  uint32_t barriers_;
  uint32_t memory_;
  int stages_;
  int stage_bytes_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace mxfour::cuda
