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
/// `wide` and pays for a second multiplication.
struct alignas(16) Scaling {
  int32_t offset;  ///< stored byte - E8M0 byte
  int32_t wide;    ///< Multiply by 2^126 first.
  float gain;      ///< Multiply the sums by this.
  int32_t unused;
};

/// The room that a Scaling takes, which keeps the next matrix on a cache line.
constexpr int kTrailerBytes = 128;

constexpr uint32_t kSigns = 0x80008000;
constexpr uint32_t kMagnitudes = 0x01C001C0;

/// Moves the four codes in each half of a word to the sign bit and bits 8 to 6 of four BF16 pairs:
/// {row g, row g + 8} of the first eight columns, then of the last eight.
///
/// Code 0 lies in place. Code 2 is in bits 9 and 2..0, and code 3 in bits 14 and 12..10. That
/// leaves bits 13 and 5..3 for code 1, too far apart for one shift; storing each XORed with its
/// neighbour lets a single three-input instruction merge and mask two shifts. Ten instructions in
/// all.
MXFOUR_INLINE void spread(uint32_t word, uint32_t (&pairs)[4]) {
  pairs[0] = word & (kSigns | kMagnitudes);
  pairs[1] = (word << 3 ^ word << 2) & (kSigns | kMagnitudes);
  pairs[2] = word << 6 & (kSigns | kMagnitudes);
  pairs[3] = (word << 1 & kSigns) | (word >> 4 & kMagnitudes);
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
              const mxfp4::View<uint8_t>& matrix);

}  // namespace mxfour::tiles
