// Activation quantisation across the lanes of a warp.
#pragma once

#include "format/qdq.h"

namespace mxfour::cuda {

/// The larger magnitude of a BF16 pair, as QdqScale takes it.
__device__ __forceinline__ uint32_t largest_of(uint32_t pair) {
  return max(pair & 0x7FFF, pair >> 16 & 0x7FFF);
}

__device__ __forceinline__ uint32_t largest_of(const uint4& v) {
  return max(max(largest_of(v.x), largest_of(v.y)), max(largest_of(v.z), largest_of(v.w)));
}

/// The maximum over each aligned group of `lanes` lanes.
__device__ __forceinline__ uint32_t largest_across(uint32_t own, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    own = max(own, __shfl_xor_sync(~0U, own, distance));
  }
  return own;
}

__device__ __forceinline__ uint4 apply(const QdqScale& scale, const uint4& v) {
  return {scale(v.x), scale(v.y), scale(v.z), scale(v.w)};
}

}  // namespace mxfour::cuda
