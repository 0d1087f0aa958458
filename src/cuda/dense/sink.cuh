// From a strip's sums to the output. They turn in shared memory, so that a lane has four
// neighbouring outputs of one token.
#pragma once

#include "cuda/dense/decoders.cuh"

namespace mxfour::cuda {

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

constexpr int kOctetSums = kOctet * kSumsStride;

/// Writes one octet's sums.
__device__ __forceinline__ void lay_down(const float (&sums)[4], float* to) {
  const int lane = ptx::lane_id();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to[(lane % 4 * 2 + i % 2) * kSumsStride + lane / 4 + i / 2 * 8] = sums[i];
}

/// This lane's four of them.
__device__ __forceinline__ const float4* own_four(const float* octet) {
  const int lane = ptx::lane_id();
  return reinterpret_cast<const float4*>(octet + lane / 4 * kSumsStride + lane % 4 * 4);
}

class Sink {
 public:
  /// Loads the bias, so make it before the products and not after.
  __device__ __forceinline__ Sink(const Strip& strip, int strip_rows)
      : strip_(strip), row_(strip.first_row + ptx::lane_id() % 4 * 4) {
    count_ = min(strip.first_row + strip_rows, strip.part.weight.rows) - row_;
    const auto bias = [&](int i) {
      return i < count_ ? strip.part.bias_at(strip.group, row_ + i) : 0;
    };
    if (strip.part.bias != nullptr) bias_ = {bias(0), bias(1), bias(2), bias(3)};
  }

  /// `is_aligned` says that every four outputs, and addends, make a vector.
  __device__ __forceinline__ void store(int octet, float4 sums, int tokens, bool is_aligned) const {
    const DensePart& part = strip_.part;
    const int token = strip_.first_token + octet * kOctet + ptx::lane_id() / 4;
    if (token >= tokens || count_ <= 0) return;
    sums += bias_;
    if (!is_aligned) {
#pragma unroll 1
      for (int i = 0; i < min(count_, 4); ++i, sums = {sums.y, sums.z, sums.w, 0})
        part.store(strip_.group, token, row_ + i, sums.x);
      return;
    }
    if (part.addend.data != nullptr) sums += part.addend.row<float4>(strip_.group, token)[row_ / 4];
    if (part.out_is_f32) {
      part.out.row<float4>(strip_.group, token)[row_ / 4] = sums;
    } else {
      part.out.row<uint2>(strip_.group, token)[row_ / 4] = {pack_bf16(sums.x, sums.y),
                                                            pack_bf16(sums.z, sums.w)};
    }
  }

 private:
  Strip strip_;
  int row_;
  int count_;
  float4 bias_{};
};

}  // namespace mxfour::cuda
