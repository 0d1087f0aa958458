// The total of the segments that a warp has finished, while it sums the next.
#pragma once

#include "cuda/dense/tile.cuh"

namespace mxfour::cuda {

/// A wide tile's first octets stay in registers, and the others wait where its group's box will be.
template <int kOctets>
struct Earlier {
  static constexpr int kHeld = kOctets == kWideOctets ? kOctets / 2 : kOctets;
  static constexpr int kWarpBytes = (kOctets - kHeld) * kPartBytes;
  using Sums = float[kOctets][4];

  float held[kHeld][4] = {};
  uint32_t parked;

  __device__ __forceinline__ explicit Earlier(uint32_t room) : parked(room + ptx::lane_id() * 16) {}

  __device__ __forceinline__ void add(Sums& sums, bool is_first) {
#pragma unroll
    for (int i = 0; i < kHeld * 4; ++i) held[i / 4][i % 4] += sums[i / 4][i % 4];
    if constexpr (kHeld < kOctets) {
      if (is_first) {  // the last item's box must have left
        ptx::wait_for_box_reads();
        ptx::sync_group(threadIdx.x / 128);
      } else {
        add_parked(sums);
      }
#pragma unroll
      for (int j = kHeld; j < kOctets; ++j)
        ptx::store_shared(parked + (j - kHeld) * kPartBytes, sums[j]);
    }
  }

  __device__ __forceinline__ void add_to(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kHeld * 4; ++i) sums[i / 4][i % 4] += held[i / 4][i % 4];
    add_parked(sums);
  }

 private:
  __device__ __forceinline__ void add_parked(Sums& sums) const {
#pragma unroll
    for (int j = kHeld; j < kOctets; ++j) {
      uint32_t words[4];
      ptx::load_shared(parked + (j - kHeld) * kPartBytes, words);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] += from_bits(words[i]);
    }
  }
};

}  // namespace mxfour::cuda
