// A head in the registers of four lanes, and its place in a page.
#pragma once

#include "core/row_problems.h"
#include "cuda/attention/attention.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mxfour::cuda {

/// Pages hold 8 x 8 matrices of 128 bytes, which ldmatrix and wgmma both read without conflicts.
template <int kSize>
struct PageLayout {
  static constexpr int kOctets = kSize / 8;
  static constexpr int kBytes = kPageTokens * kSize * 2;  // of the keys, and of the values
  static constexpr int kValueOctetBytes = kPageTokens * 16;
  static constexpr int kTileKeys = kSize == 128 ? 64 : 128;
  static constexpr int kTilePages = kTileKeys / kPageTokens;

  /// Where 8 columns of a token lie. Keys continue so from one page into the next.
  static MXFOUR_INLINE constexpr int key(int token, int octet) {
    return (token / 8 * kOctets + octet) * 128 + token % 8 * 16;
  }
  static MXFOUR_INLINE constexpr int value(int token, int octet) {
    return octet * kValueOctetBytes + token * 16;
  }
};

/// Lane 4g + c has columns 2c and 2c + 1 of every octet, as a row of an mma's operand.
template <int kSize>
struct Head {
  static constexpr int kOctets = kSize / 8;
  uint32_t pairs[kOctets];

  static __device__ __forceinline__ Head at(const Bf16* values) {
    Head head;
#pragma unroll
    for (int j = 0; j < kOctets; ++j)
      head.pairs[j] = reinterpret_cast<const uint32_t*>(values)[4 * j + ptx::lane_id() % 4];
    return head;
  }

  /// One of the lane's own values.
  __device__ __forceinline__ float operator[](int i) const {
    return i % 2 == 0 ? low_bf16(pairs[i / 2]) : high_bf16(pairs[i / 2]);
  }

  /// With another head, or a lane's values of one. For a whole warp.
  template <class Other>
  __device__ __forceinline__ float dot(const Other& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) sum = fmaf((*this)[i], other[i], sum);
    sum += __shfl_xor_sync(~0U, sum, 1);
    return sum + __shfl_xor_sync(~0U, sum, 2);
  }

  /// Normalises if there is a gain, and rotates, rounding after every operator as transformers
  /// does. For a whole warp.
  __device__ __forceinline__ void turn(const Head& turns, const Bf16* gain, float eps) {
    if (gain != nullptr) normalise(at(gain), eps);
#pragma unroll
    for (int j = 0; j < kOctets / 2; ++j) {
      const uint32_t first = pairs[j];
      const uint32_t second = pairs[kOctets / 2 + j];
      const uint32_t cos = turns.pairs[j];
      const uint32_t sin = turns.pairs[kOctets / 2 + j];
      pairs[j] = ptx::add_bf16(ptx::multiply_bf16(first, cos),
                               ptx::multiply_bf16(second, sin ^ 0x80008000));
      pairs[kOctets / 2 + j] =
          ptx::add_bf16(ptx::multiply_bf16(second, cos), ptx::multiply_bf16(first, sin));
    }
  }

  /// `octet_bytes` apart, in global or shared memory.
  __device__ __forceinline__ void store(char* to, int octet_bytes) const {
#pragma unroll
    for (int j = 0; j < kOctets; ++j)
      reinterpret_cast<uint32_t*>(to + j * octet_bytes)[ptx::lane_id() % 4] = pairs[j];
  }

 private:
  __device__ __forceinline__ void normalise(const Head& gain, float eps) {
    const float factor = inverse_rms(dot(*this), kSize, eps);
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      pairs[j] = ptx::multiply_bf16(
          gain.pairs[j], pack_bf16(low_bf16(pairs[j]) * factor, high_bf16(pairs[j]) * factor));
    }
  }
};

/// As core/attention_problem.h asks of a value that is not finite. One lane's NaN is enough.
template <int kSize>
__device__ __forceinline__ void contain(Head<kSize>& key, Head<kSize>& value) {
  uint32_t carries = 0;  // from exponents that are all ones
#pragma unroll
  for (const uint32_t pair : value.pairs) carries |= (pair & 0x7F807F80) + 0x00800080;
  if ((carries & 0x80008000) == 0) return;
  value = {};
  key.pairs[0] = ~0U;
}

/// Zeros for a page's values from `token` on. For a block.
template <int kSize>
__device__ __forceinline__ void clear_values(char* values, int token) {
  for (int i = threadIdx.x; i < kPageTokens * kSize / 8; i += blockDim.x) {
    if (i % kPageTokens >= token) reinterpret_cast<uint4*>(values)[i] = {};
  }
}

}  // namespace mxfour::cuda
