// The forward product on activations that are rounded to 8 bits, in blocks of 32, with AVX2.
#pragma once

#include <immintrin.h>

#include "cpu/isa.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {

template <class Isa>
class Int8Product {
  static constexpr int kBlocks = 4;
  static constexpr int kColumns = kBlocks * mxfp4::kBlock;
  static constexpr int kCodeBytes = kBlocks * mxfp4::kBlockBytes;
  static constexpr int kBias = 12;  // makes twice a code's value unsigned

  /// Four blocks of activations. Their products end in eight lanes, of 16 columns each.
  struct Group {
    int8_t values[2][2][32];  // by pair of blocks, and then even and odd columns
    int32_t offsets[8];       // which take kBias back
    float scales[8];
  };

  static constexpr int lane_of(int column) {
    return column / 32 % 2 * 4 + column / 64 * 2 + column / 16 % 2;
  }

 public:
  static constexpr int kOperandBytes = 2;
  static_assert(sizeof(Group) <= size_t{kOperandBytes} * kColumns);

  /// An operand's pieces must begin at multiples of four blocks. Zeros fill the last.
  static void arrange(const Bf16* row, int columns, void* operand) {
    for (int first = 0; first < columns; first += kColumns) {
      Group group{};
      for (int at = 0; at < kColumns && first + at < columns; at += mxfp4::kBlock)
        round_block(row + first + at, at, group);
      memcpy(static_cast<char*>(operand) + ptrdiff_t{first} * kOperandBytes, &group, sizeof group);
    }
  }

  static void multiply(const Matrix& matrix, const void* const* operands, int count, float* sums) {
    for_each_group<4>(count, [&]<int kTokens>(int64_t first) {
      constexpr int kRows = kTokens == 1 ? 4 : 1;
      for (int64_t row = 0; row < matrix.rows / kRows; ++row) {
        multiply_tile<kTokens, kRows>(matrix, row, operands + first,
                                      sums + first * matrix.rows + row);
      }
    });
  }

 private:
  /// By their bits, so that a NaN is the largest and reaches the sums.
  static float largest_of(const Bf16* block) {
    uint16_t most = 0;
    for (int i = 0; i < mxfp4::kBlock; ++i) {
      const uint16_t size = block[i].bits & 0x7FFF;
      most = size > most ? size : most;
    }
    return to_float(Bf16{most});
  }

  static void round_block(const Bf16* block, int first, Group& group) {
    const float step = largest_of(block) / 127;
    const float factor = step >= 0x1p-126F ? 1 / step : 0;
    for (int at = 0; at < mxfp4::kBlock; at += 8) {
      alignas(32) int32_t rounded[8];
      _mm256_store_si256(reinterpret_cast<__m256i*>(rounded),
                         _mm256_cvtps_epi32(Isa::widen(block + at) * factor));
      for (int i = 0, column = first + at; i < 8; ++i, ++column) {
        const auto value = static_cast<int8_t>(rounded[i]);
        group.values[column / 64][column % 2][column % 64 / 2] = value;
        group.offsets[lane_of(column)] -= kBias * value;
      }
      group.scales[lane_of(first + at)] = step / 2;
    }
  }

  static __m256i load(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }

  template <int kTokens>
  MXFOUR_INLINE static void add_group(const uint8_t* codes, const uint8_t* scales, int64_t block,
                                      const void* const* operands, __m256 (&sums)[kTokens]) {
    const __m256i table = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
    const __m256i nibble = _mm256_set1_epi8(15);
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i weights[2][2];
    for (int64_t pair = 0; pair < 2; ++pair) {
      const __m256i bytes = load(codes + 32 * pair);
      weights[pair][0] = _mm256_shuffle_epi8(table, bytes & nibble);
      weights[pair][1] = _mm256_shuffle_epi8(table, _mm256_srli_epi16(bytes, 4) & nibble);
    }
    int32_t exponents = 0;
    memcpy(&exponents, scales, sizeof exponents);
    const __m256i to_lanes =
        _mm256_setr_epi32(~0xFF, ~0xFF, ~0xFD, ~0xFD, ~0xFE, ~0xFE, ~0xFC, ~0xFC);
    const __m256 scale = _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_shuffle_epi8(_mm256_set1_epi32(exponents), to_lanes), 23));

#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      const auto& x = *reinterpret_cast<const Group*>(static_cast<const char*>(operands[t]) +
                                                      block * mxfp4::kBlock * kOperandBytes);
      const auto eights = [&](int pair) {  // at most 8 * 24 * 127, so they pack to 16 bits
        const __m256i even = _mm256_maddubs_epi16(weights[pair][0], load(x.values[pair][0]));
        const __m256i odd = _mm256_maddubs_epi16(weights[pair][1], load(x.values[pair][1]));
        return _mm256_madd_epi16(_mm256_add_epi16(even, odd), ones);
      };
      const __m256i biased = _mm256_madd_epi16(_mm256_packs_epi32(eights(0), eights(1)), ones);
      const __m256 exact = _mm256_cvtepi32_ps(_mm256_add_epi32(biased, load(x.offsets)));
      sums[t] = _mm256_fmadd_ps(exact * _mm256_loadu_ps(x.scales), scale, sums[t]);
    }
  }

  /// As in products.h, a tile's rows lie far apart.
  template <int kTokens, int kRows>
  static void multiply_tile(const Matrix& matrix, int64_t row, const void* const* operands,
                            float* out) {
    const int64_t row_step = matrix.rows / kRows;
    const auto start_of = [&](int r) { return (row + r * row_step) * matrix.blocks; };
    __m256 sums[kRows][kTokens] = {};
    int64_t block = 0;
    for (; block + kBlocks <= matrix.blocks; block += kBlocks) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const int64_t at = start_of(r) + block;
        const uint8_t* codes = matrix.codes + at * mxfp4::kBlockBytes;
        __builtin_prefetch(codes + Isa::kBytesAhead);
        add_group(codes, matrix.scales + at, block, operands, sums[r]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      const int64_t at = start_of(r) + block;
      __builtin_prefetch(matrix.scales + at + matrix.blocks + 64);
      if (const int64_t left = matrix.blocks - block; left > 0) {
        uint8_t codes[kCodeBytes] = {};
        uint8_t scales[kBlocks] = {};
        for (int64_t i = 0; i < left; ++i) {
          memcpy(codes + i * mxfp4::kBlockBytes, matrix.codes + (at + i) * mxfp4::kBlockBytes,
                 mxfp4::kBlockBytes);
          scales[i] = matrix.scales[at + i];
        }
        add_group(codes, scales, block, operands, sums[r]);
      }
      for (int t = 0; t < kTokens; ++t)
        out[t * matrix.rows + r * row_step] = Isa::total(sums[r][t]);
    }
  }
};

}  // namespace mxfour::cpu
