// From a strip's sums to the output, an octet at a time. Lane 4g + c has outputs g and g + 8 of
// tokens 2c and 2c + 1.
#pragma once

#include "cuda/dense/decoders.cuh"

namespace mxfour::cuda {

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

/// Of the two outputs that a lane sums.
__device__ __forceinline__ float2 bias_of(const Strip& strip) {
  if (strip.part.bias == nullptr) return {};
  const int row = strip.first_row + ptx::lane_id() / 4;
  const int last = strip.part.weight.rows - 1;
  return {strip.part.bias_at(strip.group, min(row, last)),
          strip.part.bias_at(strip.group, min(row + 8, last))};
}

/// All that can be is worked out on construction, so that it can precede the products.
template <int kRows>
class Sink {
 public:
  __device__ __forceinline__ Sink(const Strip& strip, float2 bias, int tokens)
      : bias_(bias),
        rows_(strip.part.weight.rows - strip.first_row),
        tokens_(tokens - strip.first_token),
        is_f32_(strip.part.out_is_f32),
        has_addend_(strip.part.addend.data != nullptr),
        stride_(strip.part.out.row_stride),
        addend_stride_(strip.part.addend.row_stride / 4),
        out_(strip.part.out.row(strip.group, strip.first_token) +
             strip.first_row * (is_f32_ ? 4 : 2)),
        addend_(strip.part.addend.row<float>(strip.group, strip.first_token) + strip.first_row) {}

  /// One value at a time, which is soonest done.
  __device__ __forceinline__ void store(int octet, float4 sums) const {
    float values[4];
    complete(octet, sums, values);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      char* row = out_ + token_of(octet, i) * stride_;
      if (holds(octet, i) && is_f32_) reinterpret_cast<float*>(row)[row_of(i)] = values[i];
      if (holds(octet, i) && !is_f32_) reinterpret_cast<Bf16*>(row)[row_of(i)] = to_bf16(values[i]);
    }
  }

  /// For the whole warp, and BF16 outputs of which every four make a vector.
  __device__ __forceinline__ void store_vectors(int octet, float4 sums) const {
    float values[4];
    complete(octet, sums, values);
    // Turned, a lane has one token's outputs 2c and 2c + 1, and those 8 further. Neighbours trade.
    const uint32_t low = ptx::transpose(pack_bf16(values[0], values[1]));
    const uint32_t high = ptx::transpose(pack_bf16(values[2], values[3]));
    const int lane = ptx::lane_id();
    const uint32_t other = __shfl_xor_sync(~0U, lane % 2 == 0 ? high : low, 1);
    const int token = octet * kOctet + lane / 4;
    const int row = lane % 2 * 8 + lane % 4 / 2 * 4;
    if (token < tokens_ && row < rows_) {
      *reinterpret_cast<uint2*>(out_ + token * stride_ + row * 2) =
          lane % 2 == 0 ? uint2{low, other} : uint2{other, high};
    }
  }

 private:
  static __device__ __forceinline__ int row_of(int i) { return ptx::lane_id() / 4 + i / 2 * 8; }
  static __device__ __forceinline__ int token_of(int octet, int i) {
    return octet * kOctet + ptx::lane_id() % 4 * 2 + i % 2;
  }
  __device__ __forceinline__ bool holds(int octet, int i) const {
    return token_of(octet, i) < tokens_ && row_of(i) < rows_;
  }

  __device__ __forceinline__ void complete(int octet, float4 sums, float (&values)[4]) const {
    values[0] = sums.x + bias_.x;
    values[1] = sums.y + bias_.x;
    values[2] = sums.z + bias_.y;
    values[3] = sums.w + bias_.y;
    if (!has_addend_) return;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i)
      values[i] += holds(octet, i) ? addend_[token_of(octet, i) * addend_stride_ + row_of(i)] : 0;
  }

  float2 bias_;
  int rows_;
  int tokens_;
  bool is_f32_;
  bool has_addend_;
  int64_t stride_;
  int64_t addend_stride_;
  char* out_;
  const float* addend_;
};

}  // namespace mxfour::cuda
