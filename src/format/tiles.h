// The layout that the CUDA kernels read, in both directions and for any number of tokens.
//
// A matrix is padded with zeros to whole 64 x 64 tiles, stored row by row, and ends with a Scaling.
// A tile is 16 fragments (four strips of 16 rows, each four steps of 16 columns), then its scales.
//
// A fragment is the A operand of one m16k16 tensor-core instruction, a 32-bit word a lane. Lane
// 4g + c holds rows g and g + 8; the low half of its word has their columns 2c and 2c + 8, and the
// high half the columns after those. No code crosses the halves, so a fragment is also an 8 x 8
// matrix of 16-bit elements, and `ldmatrix.trans` gives the fragment of the transposed weights.
//
// The scales are words [g][strip], with bytes {row g, row g + 8} x {first block, second block}.
//
// In a gated matrix, a strip is eight gate rows and then the matching up rows, so one thread ends
// up with both sums.
#pragma once

#include "format/bits.h"
#include "format/mxfp4.h"
#include "mxfour/weights.h"

namespace mxfour::tiles {

constexpr int kSide = 64;
constexpr int kStrips = 4;
constexpr int kSteps = 4;
constexpr int kFragmentBytes = 128;
constexpr int kCodeBytes = kStrips * kSteps * kFragmentBytes;
constexpr int kBytes = kCodeBytes + kSide * kSide / mxfp4::kBlock;

/// How a matrix's stored scale bytes relate to E8M0.
///
/// spread() leaves a code as a BF16 worth value * 2^-126, and a stored scale is the exponent field
/// of the BF16 that it is then multiplied by. Scales above 2 would overflow that field, so they
/// are all lowered and the sums raised again. Where they span too much for that, the matrix is
/// `wide` and takes a slower loop with a second multiplication.
struct alignas(16) Scaling {
  int32_t offset;  ///< stored byte - E8M0 byte
  int32_t wide;    ///< Multiply by 2^126 first.
  float gain;      ///< Multiply the sums by this.
  int32_t unused;
};

/// The room that a Scaling takes, which keeps the next matrix on a cache line.
constexpr int kTrailerBytes = 256;

/// That of format 1, which had another order of bits in a word. Its length tells it apart.
constexpr int kFirstTrailerBytes = 128;

constexpr uint32_t kSigns = 0x80008000;
constexpr uint32_t kMagnitudes = 0x01C001C0;

/// Moves the four codes in each half of a word to the sign bit and bits 8 to 6 of four BF16 pairs:
/// {row g, row g + 8} of the first eight columns, then of the last eight.
///
/// No four shifts bring all sixteen bits into place, but five overlapping views do. Two codes are
/// each the XOR of two views, which one three-input instruction merges and masks. That makes eight
/// instructions, and a search of such programs finds none with seven.
MXFOUR_INLINE void spread(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kCodes = kSigns | kMagnitudes;
#ifdef __CUDA_ARCH__
  const uint32_t swapped = __byte_perm(word, 0, 0x2301);
#else
  const uint32_t swapped = (word << 8 & 0xFF00FF00) | (word >> 8 & 0x00FF00FF);
#endif
  pairs[0] = word & kCodes;                     // bits 15, 8, 7 and 6
  pairs[1] = (word << 2 ^ word << 6) & kCodes;  // 13 ^ 9, 6 ^ 2, 5 ^ 1 and 4 ^ 0
  pairs[2] = (word << 2 ^ swapped) & kCodes;    // 13 ^ 7, 6 ^ 0, 5 ^ 15 and 4 ^ 14
  pairs[3] = swapped << 4 & kCodes;             // 3, 12, 11 and 10
}

struct Grid {
  int64_t rows;
  int64_t columns;
};

/// A gated matrix is padded so that its outputs, half as many as its rows, fill whole tiles.
inline Grid grid_of(const MatrixShape& shape) {
  return {round_up(shape.rows, shape.gated ? 2 * kSide : kSide) / kSide,
          ceil_div(shape.columns, kSide)};
}

/// Where a matrix's Scaling lies.
inline int64_t scaling_offset(const Grid& grid) { return grid.rows * grid.columns * kBytes; }

inline int64_t matrix_bytes(const MatrixShape& shape) {
  return scaling_offset(grid_of(shape)) + kTrailerBytes;
}

Scaling choose_scaling(const mxfp4::View<const uint8_t>& matrix);

/// Convert one row of tiles. `tiled` is the start of the whole matrix.
void write_row(const mxfp4::View<const uint8_t>& matrix, bool gated, int offset, int64_t tile_row,
               uint8_t* tiled);
void read_row(const uint8_t* tiled, bool gated, int offset, int64_t tile_row,
              const mxfp4::View<uint8_t>& matrix, bool is_first_format);

}  // namespace mxfour::tiles
