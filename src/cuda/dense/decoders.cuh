// From a strip's chunk in shared memory to the A operands of the mma, 32 columns a step.
#pragma once

#include "cuda/plan/dense.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mxfour::cuda {

constexpr int kStep = 32;
using Operands = uint32_t[2][4];

/// Where a panel, which starts on a multiple of 128, has a byte of a row. A lane's place is worked
/// out once: moving it along the row is then one exclusive or.
__device__ __forceinline__ uint32_t swizzled(uint32_t panel, uint32_t row, uint32_t byte) {
  return panel + (row * 128 + (byte ^ row % 8 * 16));
}

/// The outputs of one warp, or of all in a block.
struct Strip {
  const DensePart& part;
  int group;
  int first_row;
  int first_token;
};

/// What most formats have no use for.
struct PlainDecoder {
  __device__ __forceinline__ PlainDecoder(const Strip&, int /*first_chunk*/) {}

  /// Before each chunk.
  __device__ __forceinline__ void begin(int /*chunk*/) {}

  /// Whether this chunk needs rescale() before each of its steps.
  __device__ __forceinline__ bool rescales() const { return false; }
  template <int kOctets>
  __device__ __forceinline__ void rescale(int /*step*/, float (&)[kOctets][4]) {}

  /// After each segment.
  template <int kOctets>
  __device__ __forceinline__ void finish(float (&)[kOctets][4]) {}
};

/// In each, decode() takes the strip's address in the first panel, and the size of a panel. The
/// formats without one of their own are read only by wgmma.
template <DenseFormat kFormat, int kDepth = 128>
struct Decoder : PlainDecoder {
  using PlainDecoder::PlainDecoder;
};

template <>
struct Decoder<DenseFormat::kBf16> : PlainDecoder {
  using PlainDecoder::PlainDecoder;

  __device__ __forceinline__ void decode(uint32_t strip, int panel_bytes, int step,
                                         Operands& a) const {
    const int lane = ptx::lane_id();
    const uint32_t own = swizzled(strip, lane % 16, lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::load_matrices<false>((own ^ (step % 2 * 64 + i * 32)) + step / 2 * panel_bytes, a[i]);
  }
};

template <>
struct Decoder<DenseFormat::kF32> : PlainDecoder {
  using PlainDecoder::PlainDecoder;

  __device__ __forceinline__ void decode(uint32_t strip, int panel_bytes, int step,
                                         Operands& a) const {
    const int lane = ptx::lane_id();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t pair[2];
      ptx::load_shared((swizzled(strip, lane / 4, lane % 4 * 8) ^ i * 32) + step * panel_bytes,
                       pair);
      const uint32_t high = ptx::permute(pair[0], pair[1], 0x7632);  // cut off, not rounded
      a[i / 2][i % 2 * 2] = high;
      a[i / 2][i % 2 * 2 + 1] =
          pack_bf16(from_bits(pair[0]) - low_bf16(high), from_bits(pair[1]) - high_bf16(high));
    }
  }

  template <int kOctets>
  __device__ __forceinline__ void finish(float (&sums)[kOctets][4]) {
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      sums[j][0] += sums[j][2];
      sums[j][1] += sums[j][3];
    }
  }
};

/// A scale's power of two multiplies the codes, exactly. Whatever remains of it, which is 1 for the
/// usual E8M0, is the unit in which the sums are kept: they are rescaled when it changes.
template <int kDepth>
struct Decoder<DenseFormat::kFp8, kDepth> {
  __device__ __forceinline__ Decoder(const Strip& strip, int first_chunk)
      : scales_(strip.part.weight.scales),
        group_(strip.group),
        row_(min(strip.first_row, strip.part.weight.rows - 1) >> scales_.shift),
        other_row_(min(strip.first_row ^ 32, strip.part.weight.rows - 1) >> scales_.shift) {
    load(block_of(first_chunk) / 32);
  }

  __device__ __forceinline__ void begin(int chunk) {
    block_ = block_of(chunk);
    if (block_ / 32 != window_) load(block_ / 32);
  }

  __device__ __forceinline__ void decode(uint32_t strip, int, int step, Operands& a) const {
    const int lane = ptx::lane_id();
    const uint32_t factor = __shfl_sync(~0U, factor_, lane_of(step));
    constexpr int kFolded = 128 / kDepth;  // rows in 128 bytes
    const uint32_t own =
        swizzled(strip, lane / 4 / kFolded, lane / 4 % kFolded * kDepth + lane % 4 / 2 * 4);
    const uint32_t two_signed_bytes = lane % 2 == 0 ? 0x9180 : 0xB3A2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t unit = own ^ (step * 32 + i / 4 * 16);
      const uint32_t word = ptx::load_shared(unit + i % 2 * 8 * kDepth + i / 2 % 2 * 8);
      // As BF16 this is the code's value times 2^-120, subnormals included.
      const uint32_t pair = ptx::permute(word, 0, two_signed_bytes) << 4 & 0x87F087F0;
      a[i / 4][i % 4] = ptx::multiply_bf16(pair, factor);
    }
  }

  /// The same in all warps of a group, which must run the same wgmma instructions.
  __device__ __forceinline__ bool rescales() const { return rescales_; }

  template <int kOctets>
  __device__ __forceinline__ void rescale(int step, float (&sums)[kOctets][4]) {
    change_unit(__shfl_sync(~0U, remainder_, lane_of(step)), sums);
  }

  template <int kOctets>
  __device__ __forceinline__ void finish(float (&sums)[kOctets][4]) {
    change_unit(1, sums);
  }

 private:
  __device__ __forceinline__ int block_of(int chunk) const {
    return chunk * kDepth >> scales_.shift;
  }
  __device__ __forceinline__ int lane_of(int step) const {
    return block_ + (step * kStep >> scales_.shift);  // a shuffle takes it modulo 32
  }

  /// A scale as a BF16 pair for the decoded codes, and a remainder. Below 2^-120 it counts as zero.
  static __device__ __forceinline__ float split(float scale, uint32_t& factor) {
    const int exponent = min(static_cast<int>(to_bits(scale) >> 23 & 0xFF) - 127, 7);
    factor = exponent < -120 ? 0 : (exponent + 120 + 127) * 0x00800080;
    return exponent < -120 ? 1 : scale * power_of_two(-exponent);
  }

  /// Each lane holds one of 32 blocks' scales.
  __device__ __forceinline__ void load(int window) {
    window_ = window;
    const int column = min(window * 32 + ptx::lane_id(), scales_.columns - 1);
    const float own = scales_.at(group_, row_, column);
    const float other = split(scales_.at(group_, other_row_, column), factor_);
    remainder_ = split(own, factor_);
    rescales_ |= __any_sync(~0U, remainder_ != 1 || other != 1);
  }

  template <int kOctets>
  __device__ __forceinline__ void change_unit(float unit, float (&sums)[kOctets][4]) {
    if (unit == unit_) return;
    const float ratio =
        __fdividef(unit_, unit);  // the exact quotient is a call, which stalls wgmma
    unit_ = unit;
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) sums[i / 4][i % 4] *= ratio;
  }

  const BlockScales& scales_;
  int group_;
  int row_;        // of scales
  int other_row_;  // that the other half of the warp group has
  int block_ = 0;
  int window_;
  uint32_t factor_;
  float remainder_;
  bool rescales_ = false;
  float unit_ = 1;
};

template <>
struct Decoder<DenseFormat::kCompressed> : PlainDecoder {
  using Cell = compressed::Cell;

  __device__ __forceinline__ Decoder(const Strip& strip, int first_chunk)
      : PlainDecoder(strip, first_chunk),
        words_(reinterpret_cast<const uint32_t*>(strip.part.weight.compressed)) {}

  /// Whole cells at once, for a single look at the escapes.
  template <int kSteps>
  __device__ __forceinline__ void decode(uint32_t pair, int step, Operands (&a)[kSteps]) const {
    const uint32_t first = pair + step / 2 * sizeof(Cell);
    int counts[kSteps / 2];
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i)
      counts[i] = decode_cell(first + i * sizeof(Cell), a + 2 * i);
    if (counts[0] + counts[kSteps / 2 - 1] == 0) return;
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) mend(first + i * sizeof(Cell), counts[i], a + 2 * i);
  }

 private:
  /// Returns its number of escapes.
  static __device__ __forceinline__ int decode_cell(uint32_t cell, Operands* a) {
    const int lane = ptx::lane_id();
    uint32_t low[2][4];
    uint32_t high[4];
    ptx::load_shared(cell + lane * 16, low[0]);
    ptx::load_shared(cell + sizeof(Cell::low[0]) + lane * 16, low[1]);
    ptx::load_shared(cell + offsetof(Cell, high) + lane * 16, high);
    const uint32_t header = ptx::load_shared(cell + offsetof(Cell, base));
    const uint32_t bases = ptx::permute(header, 0, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {  // four weights
      const uint32_t nibbles = __funnelshift_l(high[i / 2], high[i / 2], i % 2 * 4);
      const uint32_t highs = (nibbles & compressed::kNibbleBits) + bases;
      uint32_t* pairs = &a[i / 4][i / 2 % 2][i % 2 * 2];
      pairs[0] = ptx::permute(low[i / 4][i % 4], highs, 0x5140);
      pairs[1] = ptx::permute(low[i / 4][i % 4], highs, 0x7362);
    }
    return header >> 16;
  }

  __device__ __forceinline__ void mend(uint32_t cell, int count, Operands* a) const {
    const uint32_t own = cell + offsetof(Cell, escapes);
#pragma unroll 1
    for (int e = 0; e < count; ++e) {
      const uint32_t escape = count <= compressed::kOwnEscapes ? ptx::load_shared(own + 4 * e)
                                                               : words_[ptx::load_shared(own) + e];
      const uint32_t index = (escape >> 16 & 31) == ptx::lane_id() ? escape >> 22 : 16;
      const uint32_t into_half = (escape >> 21 & 1) == 0 ? 0x3254 : 0x5410;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        uint32_t& pair = a[i / 8][i / 4 % 2][i % 4];
        if (i == index) pair = ptx::permute(pair, escape, into_half);
      }
    }
  }

  const uint32_t* words_;
};

/// Several steps from `first` on.
template <DenseFormat kFormat, int kDepth, int kSteps>
__device__ __forceinline__ void decode_steps(const Decoder<kFormat, kDepth>& decoder,
                                             uint32_t strip, int panel_bytes, int first,
                                             Operands (&a)[kSteps]) {
  if constexpr (kFormat == DenseFormat::kCompressed) {
    decoder.decode(strip, first, a);
  } else {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) decoder.decode(strip, panel_bytes, first + i, a[i]);
  }
}

}  // namespace mxfour::cuda
