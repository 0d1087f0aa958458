#include "format/tiles.h"

#include <algorithm>
#include <array>

namespace mxfour::tiles {
namespace {

/// The inverse of spread(), for one half of a word.
constexpr uint32_t shuffle(const std::array<uint32_t, 4>& codes) {
  uint32_t half =
      (codes[0] & 8) << 12 | (codes[0] & 7) << 6 | (codes[3] & 8) | (codes[3] & 7) << 10;
  // Each XOR gives one more bit from a known one.
  constexpr struct {
    int code, place, known, found;
  } kSteps[] = {{2, 3, 7, 13}, {2, 2, 6, 0}, {2, 1, 15, 5}, {1, 3, 13, 9},
                {1, 2, 6, 2},  {1, 1, 5, 1}, {1, 0, 0, 4},  {2, 0, 4, 14}};
  for (const auto& [code, place, known, found] : kSteps)
    half |= ((codes[code] >> place ^ half >> known) & 1) << found;
  return half;
}

void spread_first_format(uint32_t word, uint32_t (&pairs)[4]) {
  pairs[0] = word;
  pairs[1] = word << 3 ^ word << 2;
  pairs[2] = word << 6;
  pairs[3] = (word << 1 & kSigns) | (word >> 4 & kMagnitudes);
}

/// shuffle() is linear over GF(2), so a word is the XOR of an entry for each of its four bytes.
constexpr auto kShuffled = [] {
  std::array<std::array<uint32_t, 256>, 4> table{};
  for (int pair = 0; pair < 4; ++pair) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      std::array<uint32_t, 4> low{};
      std::array<uint32_t, 4> high{};
      low[pair] = byte & 15;
      high[pair] = byte >> 4;
      table[pair][byte] = shuffle(low) | shuffle(high) << 16;
    }
  }
  return table;
}();

/// The checkpoint byte that one of spread()'s pairs came from.
uint8_t byte_of(uint32_t pair) {
  const uint32_t codes = (pair & kSigns) >> 12 | (pair & kMagnitudes) >> 6;
  return codes | codes >> 12;
}

/// Calls visit(upper, lower, codes, scale) for each pair of blocks that share words: `upper` and
/// `lower` index the matrix's blocks, and `codes` and `scale` are offsets in the tiled matrix.
template <class Visit>
void for_each_block_pair(int64_t rows, int64_t blocks, bool gated, int64_t tile_row, Visit visit) {
  const int64_t start = tile_row * ceil_div(blocks, 2) * kBytes;
  for (int64_t strip = 0; strip < kStrips; ++strip) {
    const int64_t first = tile_row * kSide + strip * 16;
    if (first >= rows) return;
    for (int64_t g = 0; g < 8; ++g) {
      const int64_t upper = first + (gated ? 2 * g : g);
      const int64_t lower = upper + (gated ? 1 : 8);
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t tile = start + block / 2 * kBytes;
        visit(upper * blocks + block, lower * blocks + block,
              tile + (strip * kSteps + block % 2 * 2) * kFragmentBytes + g * 16,
              tile + kCodeBytes + g * 16 + strip * 4 + block % 2);
      }
    }
  }
}

}  // namespace

Scaling choose_scaling(const mxfp4::View<const uint8_t>& matrix) {
  // Lowering the scales further would push products with small activations out of FP32's range.
  constexpr int kMaxLowering = 16;
  constexpr Scaling kWide{.offset = 0, .wide = 1, .gain = 1, .unused = 0};
  const std::span<const uint8_t> scales(matrix.scales, matrix.rows * matrix.blocks);
  uint8_t largest = 0;
  for (const uint8_t scale : scales) largest = std::max(largest, scale);
  const int lowering = std::max(largest - 128, 0);
  if (lowering > kMaxLowering) return kWide;
  for (size_t i = 0; lowering > 0 && i < scales.size(); ++i) {
    const bool turns_subnormal = scales[i] < lowering + 2;
    if (turns_subnormal && mxfp4::largest_code(matrix.codes + i * mxfp4::kBlockBytes) > 0) {
      return kWide;
    }
  }
  return {.offset = 126 - lowering, .wide = 0, .gain = power_of_two(lowering), .unused = 0};
}

void write_row(const mxfp4::View<const uint8_t>& matrix, bool gated, int offset, int64_t tile_row,
               uint8_t* tiled) {
  const int64_t row_bytes = ceil_div(matrix.blocks, 2) * kBytes;
  std::fill_n(tiled + tile_row * row_bytes, row_bytes, 0);
  const auto write = [&](int64_t upper, int64_t lower, int64_t codes, int64_t scale) {
    for (int64_t step = 0; step < 2; ++step) {
      const uint8_t* top = matrix.codes + upper * mxfp4::kBlockBytes + step * 8;
      const uint8_t* bottom = matrix.codes + lower * mxfp4::kBlockBytes + step * 8;
      for (int64_t c = 0; c < 4; ++c) {
        const uint32_t word = kShuffled[0][top[c]] ^ kShuffled[1][bottom[c]] ^
                              kShuffled[2][top[c + 4]] ^ kShuffled[3][bottom[c + 4]];
        memcpy(tiled + codes + step * kFragmentBytes + c * 4, &word, sizeof word);
      }
    }
    tiled[scale] = matrix.scales[upper] + offset;
    tiled[scale + 2] = matrix.scales[lower] + offset;
  };
  for_each_block_pair(matrix.rows, matrix.blocks, gated, tile_row, write);
}

void read_row(const uint8_t* tiled, bool gated, int offset, int64_t tile_row,
              const mxfp4::View<uint8_t>& matrix, bool is_first_format) {
  const auto read = [&](int64_t upper, int64_t lower, int64_t codes, int64_t scale) {
    for (int64_t step = 0; step < 2; ++step) {
      uint8_t* top = matrix.codes + upper * mxfp4::kBlockBytes + step * 8;
      uint8_t* bottom = matrix.codes + lower * mxfp4::kBlockBytes + step * 8;
      for (int64_t c = 0; c < 4; ++c) {
        uint32_t word = 0;
        memcpy(&word, tiled + codes + step * kFragmentBytes + c * 4, sizeof word);
        uint32_t pairs[4];
        is_first_format ? spread_first_format(word, pairs) : spread(word, pairs);
        top[c] = byte_of(pairs[0]);
        bottom[c] = byte_of(pairs[1]);
        top[c + 4] = byte_of(pairs[2]);
        bottom[c + 4] = byte_of(pairs[3]);
      }
    }
    matrix.scales[upper] = tiled[scale] - offset;
    matrix.scales[lower] = tiled[scale + 2] - offset;
  };
  for_each_block_pair(matrix.rows, matrix.blocks, gated, tile_row, read);
}

}  // namespace mxfour::tiles
