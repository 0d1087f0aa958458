// From sums to the output. They turn in shared memory, so that a thread has four neighbouring
// outputs of one token.
#pragma once

#include "cuda/dense/decoders.cuh"

namespace mxfour::cuda {

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

/// Writes a strip's sums, with kStride floats from one token to the next.
template <int kRows, int kStride, int kOctets>
__device__ __forceinline__ void lay_down(const float (&sums)[kOctets][4], float* to) {
  to += ptx::lane_id() % 4 * 2 * kStride + ptx::lane_id() / 4;
#pragma unroll
  for (int j = 0; j < kOctets; ++j) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) to[(j * kOctet + i % 2) * kStride + i / 2 * 8] = sums[j][i];
  }
}

/// One thread's four outputs. All that can be is worked out before the products, not after them.
class Sink {
 public:
  /// They begin `offset` rows into the strip.
  __device__ __forceinline__ Sink(const Strip& strip, int offset, bool has_vectors)
      : part_(strip.part),
        group_(strip.group),
        row_(strip.first_row + offset),
        count_(min(4, part_.weight.rows - row_)),
        first_token_(strip.first_token),
        is_f32_(part_.out_is_f32),
        is_plain_(has_vectors && count_ > 0),
        has_addend_(part_.addend.data != nullptr),
        stride_(part_.out.row_stride),
        out_(part_.out.row(group_, first_token_) + row_ * (is_f32_ ? 4 : 2)) {
    if (part_.bias == nullptr) return;
    const auto bias = [&](int i) { return part_.bias_at(group_, min(row_ + i, part_.weight.rows - 1)); };
    bias_ = {bias(0), bias(1), bias(2), bias(3)};
  }

  /// `token` counts from the strip's first.
  __device__ __forceinline__ void store(int token, float4 sums) const {
    sums += bias_;
    if (!is_plain_) {
#pragma unroll 1
      for (int i = 0; i < count_; ++i, sums = {sums.y, sums.z, sums.w, 0})
        part_.store(group_, first_token_ + token, row_ + i, sums.x);
      return;
    }
    if (has_addend_) sums += part_.addend.row<float4>(group_, first_token_ + token)[row_ / 4];
    char* out = out_ + token * stride_;
    if (is_f32_) {
      *reinterpret_cast<float4*>(out) = sums;
    } else {
      *reinterpret_cast<uint2*>(out) = {pack_bf16(sums.x, sums.y), pack_bf16(sums.z, sums.w)};
    }
  }

 private:
  const DensePart& part_;
  int group_;
  int row_;
  int count_;
  int first_token_;
  bool is_f32_;
  bool is_plain_;
  bool has_addend_;
  int64_t stride_;
  char* out_;
  float4 bias_{};
};

}  // namespace mxfour::cuda
