// The forward packed product on Intel's matrix unit.
//
// Sixteen rows of weights are decoded a block at a time, into a ring in L1, and multiplied by up to
// three groups of tokens. Each sum passes over the blocks in order, however many tokens there are.
#pragma once

#include <immintrin.h>

#include "cpu/amx.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {

/// `Isa` is as in isa.h, and decodes a block into one vector of BF16.
template <class Isa>
class AmxProduct {
  static constexpr int kSide = amx::kRows;
  static constexpr int kMaxGroups = 3;
  static_assert(kRunRows <= kMaxGroups * kSide);

  // The registers.
  static constexpr int kSums = 0;
  static constexpr int kTokens = kSums + kMaxGroups;
  static constexpr int kWeights = kTokens + kMaxGroups;

  // A tile's load waits until the stores have reached L1, so decoding stays some blocks ahead.
  static constexpr int64_t kAhead = 2;
  static constexpr int64_t kRing = 2 * kAhead;

  /// 16 x 16 elements of four bytes.
  using Square = __m512i[kSide];

  /// The operands as [block][group][pair of columns][token].
  struct Tokens {
    uint32_t* pairs;
    int count;
    int groups;
    int64_t width;  // tokens in a group; the last is padded with zeros

    [[nodiscard]] uint32_t* tile(int64_t block, int group) const {
      return pairs + (block * groups + group) * kSide * width;
    }
  };

 public:
  static void multiply(const Matrix& matrix, const void* const* operands, int count, float* out) {
    const Tokens tokens = interleave(operands, count, matrix.blocks);
    amx::Shapes shapes;
    for (int tile = 0; tile <= kWeights; ++tile) {
      shapes.rows[tile] = kSide;
      shapes.row_bytes[tile] = tile == kWeights ? amx::kRowBytes : 4 * tokens.width;
    }
    amx::configure(shapes);
    for (int64_t row = 0; row < matrix.rows; row += kSide) multiply_band(matrix, row, tokens, out);
    amx::release();
  }

 private:
  static Tokens interleave(const void* const* operands, int count, int64_t blocks) {
    const int groups = ceil_div(count, kSide);
    const int width = ceil_div(count, groups);
    // Whole vectors are stored, each over the end of the one before.
    void* room = thread_scratch((blocks * groups * width + 1) * sizeof(__m512i));
    const Tokens tokens{static_cast<uint32_t*>(room), count, groups, width};
    for (int64_t block = 0; block < blocks; ++block) {
      for (int group = 0; group < groups; ++group) {
        Square square;
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) {
          const int t = group * width + i;
          square[i] = i < width && t < count
                          ? Isa::load(static_cast<const Bf16*>(operands[t]) + block * mxfp4::kBlock)
                          : __m512i{};
        }
        if (count == 1) {  // a single column lies in memory as a row does
          _mm512_storeu_si512(tokens.tile(block, 0), square[0]);
          continue;
        }
        transpose(square);
#pragma GCC unroll 16
        for (int64_t pair = 0; pair < kSide; ++pair)
          _mm512_storeu_si512(tokens.tile(block, group) + pair * width, square[pair]);
      }
    }
    return tokens;
  }

  static void multiply_band(const Matrix& matrix, int64_t row, Tokens tokens, float* out) {
    const Tables& table = tables();
    const int64_t blocks = matrix.blocks;
    const int64_t stride = 4 * tokens.width;
    const uint8_t* codes = matrix.codes + row * blocks * mxfp4::kBlockBytes;
    const uint8_t* scales = matrix.scales + row * blocks;
    Square ring[kRing];
    for_each_tile(tokens, []<int kGroup>() { amx::clear<kSums + kGroup>(); });
    for (int64_t block = -kAhead; block < blocks; ++block) {
      if (const int64_t next = block + kAhead; next < blocks) {
        // Each block asks for its share of the next band, in the order of memory.
        const int64_t share = (blocks + next) * kSide;
        for (int64_t at = share; at < share + kSide; at += 4)
          __builtin_prefetch(codes + at * mxfp4::kBlockBytes, 0, 2);
        __builtin_prefetch(scales + share, 0, 2);
        int64_t at = next;
#pragma GCC unroll 4
        for (__m512i& weights : ring[next % kRing]) {
          weights = Isa::decode(table, codes + at * mxfp4::kBlockBytes, scales[at], 0);
          at += blocks;
        }
      }
      if (block < 0) continue;
      amx::load<kWeights>(ring[block % kRing], amx::kRowBytes);
      for_each_tile(tokens, [&]<int kGroup>() {
        amx::load<kTokens + kGroup>(tokens.tile(block, kGroup), stride);
        amx::multiply<kSums + kGroup, kWeights, kTokens + kGroup>();
      });
    }
    for_each_tile(tokens, [&]<int kGroup>() {
      Square sums = {};
      amx::store<kSums + kGroup>(sums, amx::kRowBytes);
      transpose(sums);
      for (int64_t i = 0, t = kGroup * tokens.width; i < tokens.width && t < tokens.count; ++i, ++t)
        _mm512_storeu_si512(out + t * matrix.rows + row, sums[i]);
    });
  }

  /// Instructions name their registers, so a group's number must be a constant.
  MXFOUR_INLINE static void for_each_tile(const Tokens& tokens, auto visit) {
    visit.template operator()<0>();
    if (tokens.groups > 1) visit.template operator()<1>();
    if (tokens.groups > 2) visit.template operator()<2>();
  }

  /// A perfect shuffle rotates an element's eight-bit index by one, so four swap row and column.
  MXFOUR_INLINE static void transpose(Square& square) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kSide / 2));
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
      Square shuffled;
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        shuffled[i] = _mm512_permutex2var_epi32(square[i / 2], i % 2 == 0 ? low : high,
                                                square[i / 2 + kSide / 2]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) square[i] = shuffled[i];
    }
  }
};

}  // namespace mxfour::cpu
