// From a strip's sums to the output, an octet at a time. Lane 4g + c has outputs g and g + 8 of
// tokens 2c and 2c + 1.
#pragma once

#include "cuda/dense/decoders.cuh"
#include "cuda/dense/dense.h"
#include "cuda/reduce.cuh"

namespace mxfour::cuda {

/// Of the two outputs that a lane sums.
__device__ __forceinline__ float2 bias_of(const Strip& strip) {
  if (strip.part.bias == nullptr) return {};
  const int row = strip.first_row + ptx::lane_id() / 4;
  const int last = strip.part.weight.rows - 1;
  return {strip.part.bias_at(strip.group, min(row, last)),
          strip.part.bias_at(strip.group, min(row + 8, last))};
}

/// All that can be is worked out on construction, so that it can precede the products.
template <int kRows, int kOctets>
class Sink {
 public:
  __device__ __forceinline__ Sink(const DenseParameters& p, const Strip& strip, float2 bias)
      : bias_(bias),
        rows_(strip.part.weight.rows - strip.first_row),
        tokens_(min(kOctets * kOctet, p.problem.tokens - strip.first_token)),
        has_vectors_(kRows == 16 && kOctets > 1 && p.has_vectors),
        is_f32_(strip.part.out_is_f32),
        has_addend_(strip.part.addend.data != nullptr),
        stride_(strip.part.out.row_stride),
        addend_stride_(strip.part.addend.row_stride / 4),
        out_(strip.part.out.row(strip.group, strip.first_token) +
             strip.first_row * (is_f32_ ? 4 : 2)),
        addend_(strip.part.addend.row<float>(strip.group, strip.first_token) + strip.first_row) {}

  /// Octets `first`, `first + step` and so on, as far as there are any. The choices are made
  /// outside the loops, so that the octets' latencies overlap.
  template <int kCount>
  __device__ __forceinline__ void store(int first, int step, const float4 (&sums)[kCount]) const {
    float values[kCount][4];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      values[j][0] = sums[j].x + bias_.x;
      values[j][1] = sums[j].y + bias_.x;
      values[j][2] = sums[j].z + bias_.y;
      values[j][3] = sums[j].w + bias_.y;
    }
    const auto for_each = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kCount * 4; ++i) {
        const int token = (first + i / 4 * step) * kOctet + ptx::lane_id() % 4 * 2 + i % 2;
        const int row = ptx::lane_id() / 4 + i / 2 % 2 * 8;
        if (i % 4 < kRows / 4 && token < tokens_ && row < rows_)
          visit(token, row, values[i / 4][i % 4]);
      }
    };
    if (has_addend_)
      for_each([&](int token, int row, float& value) {
        value += addend_[token * addend_stride_ + row];
      });
    if (has_vectors_) {
      store_vectors(first, step, values);
    } else if (is_f32_) {
      for_each([&](int token, int row, float value) { at<float>(token)[row] = value; });
    } else {
      for_each([&](int token, int row, float value) { at<Bf16>(token)[row] = to_bf16(value); });
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ T* at(int token) const {
    return reinterpret_cast<T*>(out_ + token * stride_);
  }

  /// Turned, a lane has one token's outputs 2c and 2c + 1, and those 8 further. Neighbours trade.
  template <int kCount>
  __device__ __forceinline__ void store_vectors(int first, int step,
                                                const float (&values)[kCount][4]) const {
    const int lane = ptx::lane_id();
    uint2 fours[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      fours[j] = {ptx::transpose(pack_bf16(values[j][0], values[j][1])),
                  ptx::transpose(pack_bf16(values[j][2], values[j][3]))};
    }
#pragma unroll
    for (auto& [low, high] : fours) {
      const uint32_t other = __shfl_xor_sync(~0U, lane % 2 == 0 ? high : low, 1);
      low = lane % 2 == 0 ? low : other;
      high = lane % 2 == 0 ? other : high;
    }
    const int four = lane % 2 * 2 + lane % 4 / 2;
    const int own = first * kOctet + lane / 4;
    uint2* to = at<uint2>(own) + four;
#pragma unroll
    for (int j = 0; j < kCount; ++j, to += step * stride_) {  // an octet's rows, in 8-byte vectors
      if (own + j * step * kOctet < tokens_ && four * 4 < rows_) *to = fours[j];
    }
  }

  float2 bias_;
  int rows_;
  int tokens_;
  bool has_vectors_;
  bool is_f32_;
  bool has_addend_;
  int64_t stride_;
  int64_t addend_stride_;
  char* out_;
  const float* addend_;
};

}  // namespace mxfour::cuda
