// Sums, maxima and scans across the threads of a warp or a block.
#pragma once

#include <cstdint>

namespace mxfour::cuda {

/// The sum of `own` over the lanes up to and including this one.
template <class Integer>
__device__ __forceinline__ Integer scan_over_warp(Integer own) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Integer other = __shfl_up_sync(~0U, own, distance);
    if (threadIdx.x % 32 >= distance) own += other;
  }
  return own;
}

/// The same in every lane, and in a fixed order.
__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// A warp as the team of lanes that code shared with the host expects.
struct Warp {
  static constexpr int kLanes = 32;
  int lane = threadIdx.x % 32;

  static __device__ __forceinline__ void sync() { __syncwarp(); }
  static __device__ __forceinline__ float sum(float value) { return sum_over_warp(value); }

  static __device__ __forceinline__ float exchange(float value, int distance) {
    return __shfl_xor_sync(~0U, value, distance);
  }

  static __device__ __forceinline__ float max(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }

  static __device__ __forceinline__ uint64_t max(uint64_t value) {
    const uint32_t high = __reduce_max_sync(~0U, static_cast<uint32_t>(value >> 32));
    return uint64_t{high} << 32 |
           __reduce_max_sync(~0U, value >> 32 == high ? static_cast<uint32_t>(value) : 0);
  }
};

/// The same in every thread, and in a fixed order. A barrier must come between two calls.
__device__ __forceinline__ float sum_over_block(float value, float (&parts)[32]) {
  parts[threadIdx.x / 32] = sum_over_warp(value);
  __syncthreads();
  return sum_over_warp(threadIdx.x % 32 < blockDim.x / 32 ? parts[threadIdx.x % 32] : 0);
}

__device__ __forceinline__ float sum_over_block(float value) {
  __shared__ float parts[32];
  return sum_over_block(value, parts);
}

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4 four_of(const float (&sums)[4]) {
  return {sums[0], sums[1], sums[2], sums[3]};
}

/// Every warp has a part of kWarps results of mma. Warp w gets the w-th total, added in a fixed
/// order. A barrier must come between two calls.
template <int kWarps>
__device__ __forceinline__ float4 sum_across_warps(const float (&sums)[kWarps][4]) {
  __shared__ float4 parts[kWarps][kWarps][32];
  const int warp = threadIdx.x / 32;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) parts[warp][i][threadIdx.x % 32] = four_of(sums[i]);
  __syncthreads();
  float4 total{};
#pragma unroll
  for (const auto& part : parts) total += part[warp][threadIdx.x % 32];
  return total;
}

}  // namespace mxfour::cuda
