// BF16 weights in 12 bits, without loss, in the order of the tensor cores' A operand.
//
// A weight keeps its low byte. Its high byte is a sign and seven bits of exponent, which among
// neighbours nearly always lie within 8 of each other: so a nibble holds the sign and an offset
// from a base. The few weights outside that range are listed as escapes.
//
// A cell is 16 rows x 64 columns, and a pair is two side by side. Pairs lie by tile of 64 rows,
// then by column, then by row, and the escapes that did not fit in their cells follow the last.
#pragma once

#include "format/bf16.h"

namespace mxfour::compressed {

constexpr int kRows = 16;
constexpr int kColumns = 64;
constexpr int kStrips = 4;  // of 16 rows, in a tile
constexpr int kOwnEscapes = 3;

/// Each lane has 32 weights: the halves of the 16 registers of four mma operands.
struct Cell {
  uint8_t low[2][32][16];  // weights 0 to 15, and 16 to 31, of each lane

  /// Byte j of word w has the sign of weight 8w + j in bit 7 and its offset in bits 0 to 2. Rotated
  /// left by four, the word has weights 8w + 4 + j in the same places.
  uint32_t high[32][4];

  uint16_t base;
  uint16_t count;  // of escapes

  /// Each is a weight, with its lane from bit 16 and its index from bit 21. If there are too many,
  /// the first word says where they are, in words from the start of the matrix.
  uint32_t escapes[kOwnEscapes];
};
static_assert(sizeof(Cell) == 1552);

constexpr uint32_t kNibbleBits = 0x87878787;

constexpr int kPairBytes = 2 * sizeof(Cell);

/// `chunks` is the number of pairs along a row.
MXFOUR_INLINE constexpr int64_t pair_offset(uint32_t strip, int chunk, int chunks) {
  return ((int64_t{strip / kStrips} * chunks + chunk) * kStrips + strip % kStrips) * kPairBytes;
}

constexpr int64_t cells_of(int64_t rows, int64_t columns) {
  return round_up(ceil_div(rows, kRows), kStrips) * round_up(ceil_div(columns, kColumns), 2);
}

/// With room for two more escapes a cell.
constexpr int64_t bytes_of(int64_t rows, int64_t columns) {
  return cells_of(rows, columns) * int64_t{sizeof(Cell) + 2 * sizeof(uint32_t)};
}

}  // namespace mxfour::compressed
