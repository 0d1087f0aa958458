#include "core/compress.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <vector>

#include "core/parallel.h"

namespace mxfour::compressed {
namespace {

constexpr int kOffsets = 8;

/// The part of a matrix that one cell covers. What lies beyond the matrix decodes to something
/// finite, and meets zeros or lands in sums that nobody reads.
struct Source {
  const Bf16* corner;
  int64_t stride;
  int rows;
  int columns;

  /// visit(lane, index, bits)
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int row = 0; row < rows; ++row) {
      for (int k = 0; k < columns; ++k) {
        visit(row % 8 * 4 + k % 8 / 2, k / 8 * 4 + row / 8 * 2 + k % 2,
              corner[row * stride + k].bits);
      }
    }
  }
};

int exponent_of(uint16_t bits) { return bits >> 8 & 0x7F; }

int best_base(const Source& source) {
  std::array<int, 129> below{};
  source.for_each([&](int, int, uint16_t bits) { ++below[exponent_of(bits) + 1]; });
  std::partial_sum(below.begin(), below.end(), below.begin());
  int best = 0;
  for (int base = 1; base + kOffsets < std::ssize(below); ++base) {
    if (below[base + kOffsets] - below[base] > below[best + kOffsets] - below[best]) best = base;
  }
  return best;
}

/// Writes up to `room` of the escapes.
Cell encode_cell(const Source& source, uint32_t* escapes, int room) {
  Cell cell{};
  cell.base = best_base(source);
  source.for_each([&](uint32_t lane, uint32_t index, uint16_t bits) {
    const uint32_t offset = exponent_of(bits) - cell.base;
    if (offset >= kOffsets) {
      if (cell.count < room) escapes[cell.count] = bits | lane << 16 | index << 21;
      ++cell.count;
      return;
    }
    cell.low[index / 16][lane][index % 16] = bits & 0xFF;
    const uint32_t nibble = ((bits >> 8 & 0x80) | offset) << index % 4 * 8;
    cell.high[lane][index / 8] |= std::rotr(nibble, static_cast<int>(index & 4));
  });
  return cell;
}

}  // namespace

bool encode(const Bf16* values, int rows, int columns, uint8_t* out, const Threads& threads) {
  const int chunks = ceil_div(columns, 2 * int64_t{kColumns});
  const int64_t count = cells_of(rows, columns);
  const auto source_of = [&](int64_t index) {
    const int64_t pair = index / 2;
    const auto row = static_cast<int>((pair / kStrips / chunks * kStrips + pair % kStrips) * kRows);
    const auto column = static_cast<int>((pair / kStrips % chunks * 2 + index % 2) * kColumns);
    const bool is_inside = row < rows && column < columns;
    return Source{values + (is_inside ? int64_t{row} * columns + column : 0), columns,
                  std::min(kRows, rows - row), std::min(kColumns, columns - column)};
  };
  auto* cells = reinterpret_cast<Cell*>(out);
  parallel_for(threads, count, [&](int64_t index) {
    std::array<uint32_t, kOwnEscapes> own{};
    cells[index] = encode_cell(source_of(index), own.data(), kOwnEscapes);
    std::copy(own.begin(), own.end(), cells[index].escapes);
  });

  auto* words = reinterpret_cast<uint32_t*>(out);
  int64_t next = count * sizeof(Cell) / sizeof(uint32_t);
  const int64_t end = bytes_of(rows, columns) / sizeof(uint32_t);
  if (end > UINT32_MAX) return false;
  std::fill(words + next, words + end, 0);
  for (int64_t index = 0; index < count; ++index) {
    Cell& cell = cells[index];
    if (cell.count <= kOwnEscapes) continue;
    if (next + cell.count > end) return false;
    encode_cell(source_of(index), words + next, cell.count);
    cell.escapes[0] = next;
    next += cell.count;
  }
  return true;
}

}  // namespace mxfour::compressed
