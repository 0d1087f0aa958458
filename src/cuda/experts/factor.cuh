// An adapter's FP32 factors as operands of mma. Every kernel takes these steps in the same order.
#pragma once

#include "cuda/experts/lora.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mxfour::cuda {

/// The warps that take turns at 32 columns of a shrinking product, and add their sums in order.
constexpr int kShrinkWarps = 8;

/// Ranks g and g + 8 of a slab, for the lane's group of 8 columns. Zeros lie beyond the factor.
class ShrinkingFactor {
 public:
  ShrinkingFactor() = default;

  __device__ __forceinline__ ShrinkingFactor(const Factor& factor, int expert, int slab,
                                             int group) {
    const int rank = slab * kSlabRanks + ptx::lane_id() / 4;
    load(factor, expert, rank, group, top_);
    load(factor, expert, rank + 8, group, bottom_);
  }

  template <int kOctets>
  __device__ __forceinline__ void multiply(const uint4 (&b)[kOctets],
                                           float (&sums)[kOctets][4]) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      uint32_t high[4], low[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 values = (j % 2 == 0 ? top_ : bottom_)[i + j / 2];
        const SplitPair pair = split(values.x, values.y);
        high[j] = pair.high;
        low[j] = pair.low;
      }
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        ptx::mma(sums[j], low, i == 0 ? b[j].x : b[j].z, i == 0 ? b[j].y : b[j].w);
        ptx::mma(sums[j], high, i == 0 ? b[j].x : b[j].z, i == 0 ? b[j].y : b[j].w);
      }
    }
  }

 private:
  static __device__ __forceinline__ void load(const Factor& factor, int expert, int rank, int group,
                                              float2 (&pairs)[4]) {
    const int first = factor.gated ? group / 2 * 16 : group * 8;
    const bool exists = rank < factor.rank && first < factor.side;
    const auto* from = reinterpret_cast<const float4*>(factor.row(expert, rank) + first);
    const auto at = [&](int i) { return exists ? from[i] : float4{}; };
    if (factor.gated) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 v = at(i);
        pairs[i] = group % 2 == 0 ? float2{v.x, v.z} : float2{v.y, v.w};
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 v = at(i);
        pairs[2 * i] = {v.x, v.y};
        pairs[2 * i + 1] = {v.z, v.w};
      }
    }
  }

  float2 top_[4];
  float2 bottom_[4];
};

/// A slab's ranks for one strip of outputs, divided by the gain that the strip's sums will get.
class ExpandingFactor {
 public:
  /// value(rank within the slab, column within the strip)
  template <class Value>
  __device__ __forceinline__ ExpandingFactor(int ranks, float gain, const Value& value) {
    const int lane = ptx::lane_id();
    const float lowering = power_of_two(127 - static_cast<int>(to_bits(gain) >> 23));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto lowered = [&](int rank) {
        const float own = value(rank, i % 2 * 8 + lane / 4);
        return rank < ranks ? own * lowering : 0;
      };
      const int rank = i / 2 * 8 + lane % 4 * 2;
      const SplitPair pair = split(lowered(rank), lowered(rank + 1));
      high_[i] = pair.high;
      low_[i] = pair.low;
    }
  }

  /// `b` has the high parts of the slab's low-rank rows, and then their low parts.
  __device__ __forceinline__ void multiply(const uint32_t (&b)[4], float (&sums)[4]) const {
    ptx::mma(sums, low_, b[0], b[1]);
    ptx::mma(sums, high_, b[2], b[3]);
    ptx::mma(sums, high_, b[0], b[1]);
  }

 private:
  uint32_t high_[4];
  uint32_t low_[4];
};

}  // namespace mxfour::cuda
