// From a tile in shared memory to tensor-core operands in registers. See format/tiles.h.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "format/tiles.h"

namespace mxfour::cuda {

/// A warp's A operands for one tile: 16 outputs, and four steps of 16 along the sum.
using Fragments = uint32_t[4][4];

/// Forward, warp w of a group takes strip w of the tile. Backward it takes step w of every strip,
/// transposed.
template <bool kBackward>
class Decoder {
 public:
  __device__ __forceinline__ explicit Decoder(int warp) {
    const int lane = ptx::lane_id();
    const int fragment =
        kBackward ? lane / 8 * tiles::kSteps + warp : warp * tiles::kSteps + lane / 8;
    codes_ = fragment * tiles::kFragmentBytes + lane % 8 * 16;
    scales_ = tiles::kCodeBytes + (kBackward ? lane % 4 * 32 : lane / 4 * 16 + warp * 4);
    block_ = warp < 2 ? 0x6420 : 0x7531;
  }

  /// This lane's bytes of a tile.
  struct Packed {
    uint32_t words[4];
    uint32_t scales[kBackward ? 4 : 1];
  };

  [[nodiscard]] __device__ __forceinline__ Packed load(uint32_t tile) const {
    Packed packed;
    ptx::load_matrices<kBackward>(tile + codes_, packed.words);
    if constexpr (kBackward) {  // a pair is two neighbouring rows, each with its own scale
      uint32_t even_rows[4], odd_rows[4];
      ptx::load_shared(tile + scales_, even_rows);
      ptx::load_shared(tile + scales_ + 16, odd_rows);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        packed.scales[step] = __byte_perm(even_rows[step], odd_rows[step], block_);
      }
    } else {
      packed.scales[0] = ptx::load_shared(tile + scales_);
    }
    return packed;
  }

  /// See tiles::Scaling for kWide.
  template <bool kWide>
  static __device__ __forceinline__ void decode(const Packed& packed, int step, uint32_t (&a)[4]) {
    constexpr uint32_t kTwoTo126 = 0x7E807E80;
    uint32_t pairs[4];
    tiles::spread(packed.words[step], pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = kWide ? ptx::multiply_bf16(pairs[i], kTwoTo126) : pairs[i];
      // Transposing a fragment also swaps its two off-diagonal quarters.
      a[kBackward ? i % 2 * 2 + i / 2 : i] = ptx::multiply_bf16(pair, factor(packed, step, i % 2));
    }
  }

  template <bool kWide>
  static __device__ __forceinline__ void decode(const Packed& packed, Fragments& a) {
#pragma unroll
    for (int step = 0; step < 4; ++step) decode<kWide>(packed, step, a[step]);
  }

 private:
  /// Bytes 0 and 2, or 1 and 3, of a word as the exponents of a BF16 pair.
  static __device__ __forceinline__ uint32_t exponents(uint32_t word, int odd) {
    return (odd != 0 ? word >> 1 : word << 7) & 0x7F807F80;
  }

  /// The scales of a step's pairs from the stored matrix's upper eight rows, or its lower eight.
  static __device__ __forceinline__ uint32_t factor(const Packed& packed, int step, int lower) {
    if constexpr (kBackward) {
      return exponents(packed.scales[step], lower);
    } else {
      const uint32_t both = exponents(packed.scales[0], step / 2);
      return lower != 0 ? ptx::broadcast<1>(both) : ptx::broadcast<0>(both);
    }
  }

  uint32_t codes_;  // this lane's offsets within a tile
  uint32_t scales_;
  uint32_t block_;  // backward: selects the scale bytes of the block that this warp's step is in
};

}  // namespace mxfour::cuda
