// From the keys that a token sees, wherever they lie, to tiles of BF16 in shared memory.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sparse/sparse.h"

namespace mxfour::cuda {

constexpr int kSparseTileKeys = sparse::kTileKeys;
constexpr int kSparseThreads = 256;

/// Eight codes to BF16, through scaled(a pair of them times 2^-120).
template <class Scaled>
__device__ __forceinline__ uint4 widen_e4m3(uint32_t low, uint32_t high, const Scaled& scaled) {
  const auto pair = [&](uint32_t codes, uint32_t selectors) {
    return scaled(ptx::permute(codes, 0, selectors) << 4 & 0x87F087F0);
  };
  return {pair(low, 0x9180), pair(low, 0xB3A2), pair(high, 0x9180), pair(high, 0xB3A2)};
}

__device__ __forceinline__ uint32_t scale_in_two_steps(uint32_t tiny, uint32_t scale) {
  return ptx::multiply_bf16(ptx::multiply_bf16(tiny, 0x7B807B80), scale);
}

/// Four lanes share a key. A tile is 8 x 8 matrices [key][value], in the order [key / 8][value /
/// 8].
template <int kSize>
class KeyGather {
 public:
  __device__ __forceinline__ KeyGather(const sparse::Problem& p, int token, const sparse::Row& row)
      : p_(p), token_(token), row_(row) {}

  /// Starts a tile on its way into registers. Tiles come in order.
  __device__ __forceinline__ void fetch(int tile) {
    if (tile % 4 == 0) {  // each of the four lanes looks up one tile's key
      const int index =
          (tile + quarter()) * kSparseTileKeys + threadIdx.x / 32 * 8 + threadIdx.x % 8;
      found_ = index < p_.seen(row_) ? p_.seen_key(token_, row_, index) : nullptr;
    }
    key_ = reinterpret_cast<const uint4*>(
        __shfl_sync(~0U, reinterpret_cast<uintptr_t>(found_), tile % 4 * 8 + threadIdx.x % 8));
    const bool reads = key_ != nullptr && p_.shape.quantised;
#pragma unroll
    for (int i = 0; i < kBlocks + 2; ++i) vectors_[i] = reads ? key_[4 * i + quarter()] : uint4{};
    scales_ = reads ? *reinterpret_cast<const uint2*>(key_ + 4 * (kBlocks + 2)) : uint2{};
  }

  /// Writes that tile, with zeros past the last key.
  __device__ __forceinline__ void put(char* tile) const {
    uint4* own = reinterpret_cast<uint4*>(tile) + threadIdx.x / 32 * kSize + threadIdx.x % 8;
    const auto octet = [&](int index) -> uint4& { return own[8 * index]; };
    if (!p_.shape.quantised) {
#pragma unroll 4
      for (int i = quarter(); i < kSize / 8; i += 4) octet(i) = key_ == nullptr ? uint4{} : key_[i];
      return;
    }
    // One multiplication undoes the shift of the exponent and scales, unless that would overflow.
    const bool is_large = __vcmpgtu4(scales_.x, kBlocks < 4 ? 0xFFFFFF86 : 0x86868686) != 0 ||
                          (kBlocks > 4 && __vcmpgtu4(scales_.y, 0xFF868686) != 0);
    const auto put_blocks = [&](const auto& scaled) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const uint32_t scale = ((i < 4 ? scales_.x : scales_.y) >> i % 4 * 8 & 255) * 0x00800080;
        const auto own = [&](uint32_t tiny) { return scaled(tiny, scale); };
        octet(8 * i + 2 * quarter()) = widen_e4m3(vectors_[i].x, vectors_[i].y, own);
        octet(8 * i + 2 * quarter() + 1) = widen_e4m3(vectors_[i].z, vectors_[i].w, own);
      }
    };
    if (is_large) {
      put_blocks([](uint32_t tiny, uint32_t scale) { return scale_in_two_steps(tiny, scale); });
    } else {
      put_blocks([](uint32_t tiny, uint32_t scale) {
        return ptx::multiply_bf16(tiny, scale + 120 * 0x00800080);
      });
    }
    octet(8 * kBlocks + quarter()) = vectors_[kBlocks];
    octet(8 * kBlocks + 4 + quarter()) = vectors_[kBlocks + 1];
  }

 private:
  static constexpr int kBlocks = kSize / sparse::kKeyBlock - 1;

  static __device__ __forceinline__ int quarter() { return ptx::lane_id() / 8; }

  const sparse::Problem& p_;
  int token_;
  sparse::Row row_;
  const uint8_t* found_ = nullptr;
  const uint4* key_ = nullptr;
  uint4 vectors_[kBlocks + 2];
  uint2 scales_;
};

}  // namespace mxfour::cuda
