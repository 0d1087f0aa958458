// How the tile kernel's warps, anywhere in a cluster, bring a strip's segments together.
//
// Each octet of a strip has an owner among the blocks. Every warp sends its sums there straight
// from its registers, and they arrive on a barrier: so no block waits for more than its own share.
#pragma once

#include "cuda/dense/tile.cuh"

namespace mxfour::cuda {

template <int kOctets>
class Exchange {
 public:
  /// `inbox` and `barriers` are addresses in shared memory, the same in every block.
  __device__ __forceinline__ Exchange(const TileParameters& p, uint32_t inbox, uint32_t barriers,
                                      int rank, int strip, int parts)
      : rank_(rank),
        splits_(p.splits),
        parts_(parts),
        last_slot_(p.slots - 1),
        first_owner_(strip % splits_),
        first_own_(rank - first_owner_ + (rank < first_owner_ ? splits_ : 0)),
        slots_(inbox + (strip * p.slots * parts * 32 + ptx::lane_id()) * 16),
        barrier_{barriers + strip * 8} {}

  /// Owners take turns, so this block has every splits-th octet: one in each slot of its inbox.
  [[nodiscard]] __device__ __forceinline__ int octet_in(int slot) const {
    return first_own_ + slot * splits_;
  }

  __device__ __forceinline__ void send(int part, const float (&sums)[kOctets][4]) const {
    uint32_t to = slots_ + part * kPartBytes;
    int owner = first_owner_;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      ptx::send_to_block(to, sums[j], barrier_, owner, owner == rank_);
      owner = owner + 1 == splits_ ? 0 : owner + 1;
      if (owner == first_owner_) to += parts_ * kPartBytes;
    }
  }

  /// What the other blocks' warps in this one's place send here, if each has `own_parts`.
  [[nodiscard]] __device__ __forceinline__ int bytes_due(int own_parts) const {
    return (kOctets - first_own_ + splits_ - 1) / splits_ * (splits_ - 1) * own_parts * kPartBytes;
  }

  /// By every team's warp of the strip, after its sends.
  __device__ __forceinline__ void close(int bytes_due) const {
    __syncwarp();
    if (ptx::lane_id() == 0) ptx::arrive_expecting(barrier_, bytes_due);
  }

  /// The parts of slots `first`, `first + step` and so on, each added in order. A slot past the
  /// last gives leftovers, which costs less than a branch.
  template <int kSlots>
  __device__ __forceinline__ void add(int first, int step, float4 (&totals)[kSlots]) const {
    uint32_t from[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      from[i] = slots_ + min(first + i * step, last_slot_) * parts_ * kPartBytes;
      totals[i] = {};
    }
    const auto add_parts = [&]<int kParts>(int part) {
      uint32_t loaded[kParts * kSlots][4];
#pragma unroll
      for (int i = 0; i < kParts * kSlots; ++i)
        ptx::load_shared(from[i % kSlots] + (part + i / kSlots) * kPartBytes, loaded[i]);
#pragma unroll
      for (int i = 0; i < kParts * kSlots; ++i) {
        const auto& [x, y, z, w] = loaded[i];
        totals[i % kSlots] += float4{from_bits(x), from_bits(y), from_bits(z), from_bits(w)};
      }
    };
    barrier_.wait(0);
#pragma unroll 1
    for (int part = 0; part + 1 < parts_; part += 2) add_parts.template operator()<2>(part);
    if (parts_ % 2 != 0) add_parts.template operator()<1>(parts_ - 1);
  }

 private:
  int rank_;
  int splits_;
  int parts_;
  int last_slot_;
  int first_owner_;
  int first_own_;
  uint32_t slots_;
  ptx::Barrier barrier_;
};

}  // namespace mxfour::cuda
