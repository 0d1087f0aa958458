// The biases of the two outputs that a lane sums, in a strip of one expert's matrix. They are best
// loaded before the sums are formed: they are rarely in any cache. `all` may be null.
#pragma once

#include "cuda/ptx/copy.cuh"

namespace mxfour::cuda {

__device__ __forceinline__ float2 load_gated_bias(const float* all, int intermediate, int expert,
                                                  int strip) {
  const int output = strip * 8 + ptx::lane_id() / 4;
  if (all == nullptr || output >= intermediate) return {};
  return __ldcg(reinterpret_cast<const float2*>(all) + int64_t{expert} * intermediate + output);
}

__device__ __forceinline__ float2 load_plain_bias(const float* all, int outputs, int expert,
                                                  int strip) {
  const int output = strip * 16 + ptx::lane_id() / 4;
  if (all == nullptr || output >= outputs) return {};
  const float* bias = all + int64_t{expert} * outputs + output;
  return {__ldcg(bias), __ldcg(bias + 8)};
}

}  // namespace mxfour::cuda
