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
  __device__ __forceinline__ Decoder(int warp, bool wide) : wide_(wide) {
    const int lane = ptx::lane_id();
    const int fragment = kBackward ? lane / 8 * tiles::kSteps + warp : warp * tiles::kSteps + lane / 8;
    codes_ = fragment * tiles::kFragmentBytes + lane % 8 * 16;
    scales_ = tiles::kCodeBytes + (kBackward ? lane % 4 * 32 : lane / 4 * 16 + warp * 4);
    block_ = warp < 2 ? 0x6420 : 0x7531;
  }

  __device__ __forceinline__ void operator()(uint32_t tile, Fragments& a) const {
    uint32_t words[4];
    ptx::load_matrices<kBackward>(tile + codes_, words);
    uint32_t scales[4][2];
    load_scales(tile + scales_, scales);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t pairs[4];
      tiles::spread(words[step], pairs);
      // Transposing a fragment also swaps its two off-diagonal quarters.
      a[step][0] = pairs[0];
      a[step][1] = pairs[kBackward ? 2 : 1];
      a[step][2] = pairs[kBackward ? 1 : 2];
      a[step][3] = pairs[3];
    }
    if (wide_) {
      constexpr uint32_t kTwoTo126 = 0x7E807E80;
#pragma unroll
      for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = ptx::multiply_bf16(a[i / 4][i % 4], kTwoTo126);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[step][i] = ptx::multiply_bf16(a[step][i], scales[step][kBackward ? i / 2 : i % 2]);
      }
    }
  }

 private:
  /// Bytes 0 and 2, or 1 and 3, of a word as the exponents of a BF16 pair.
  static __device__ __forceinline__ uint32_t exponents(uint32_t word, int odd) {
    return (odd != 0 ? word >> 1 : word << 7) & 0x7F807F80;
  }

  /// scales[step] are the factors for the stored matrix's upper eight rows and its lower eight.
  __device__ __forceinline__ void load_scales(uint32_t address, uint32_t (&scales)[4][2]) const {
    if constexpr (kBackward) {  // a pair is two neighbouring rows, each with its own scale
      uint32_t even_rows[4], odd_rows[4];
      ptx::load_shared(address, even_rows);
      ptx::load_shared(address + 16, odd_rows);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint32_t word = __byte_perm(even_rows[step], odd_rows[step], block_);
        scales[step][0] = exponents(word, 0);
        scales[step][1] = exponents(word, 1);
      }
    } else {
      const uint32_t word = ptx::load_shared(address);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        scales[step][0] = ptx::broadcast<0>(exponents(word, step / 2));
        scales[step][1] = ptx::broadcast<1>(exponents(word, step / 2));
      }
    }
  }

  uint32_t codes_;   // this lane's offsets within a tile
  uint32_t scales_;
  uint32_t block_;   // backward: selects the scale bytes of the block that this warp's step is in
  bool wide_;
};

}  // namespace mxfour::cuda
