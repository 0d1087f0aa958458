// The packed FP32 products for many tokens.
//
// Too few sums fit the registers to pay for decoding a weight. So weights are decoded once, into a
// panel that stays in L1, and the tokens pass over it. Every sum has the order that products.h
// gives it, so the bits are the same.
#pragma once

#include "cpu/isa.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {

template <class Isa>
class Panels {
  using Vector = typename Isa::Sums;
  static constexpr int64_t kBlock = mxfp4::kBlock;
  static constexpr int64_t kSteps = Isa::kSteps;
  static constexpr int64_t kWidth = kBlock / kSteps;
  static constexpr int kSums = Isa::kRegisters * 3 / 4;

  // The forward product's panel, which three tokens pass over at a time: 12 or 18 KiB.
  static constexpr int64_t kRows = kSums / 3;
  static constexpr int64_t kRowBlocks = Isa::kRegisters > 16 ? 18 : 24;

  /// What a panel's rows have summed so far, for each token.
  using Partials = float[kRunRows][kRows][kWidth];

 public:
  static void multiply(const Matrix& matrix, const void* const* operands, int count, float* out) {
    // Whole operands would not fit L2, so a band of rows takes turns at each part of them.
    constexpr int64_t kBand = 32;
    for (int64_t band = 0; band < matrix.rows; band += kBand) {
      alignas(64) Partials sums[kBand / kRows];
      for (Partials& each : sums) memset(each, 0, count * sizeof each[0]);
      for (int64_t block = 0; block < matrix.blocks; block += kRowBlocks) {
        for (int64_t r = 0; r < kBand; r += kRows)
          add_panel(matrix, band + r, block, operands, count, sums[r / kRows]);
      }
      for (int64_t t = 0; t < count; ++t) {
        for (int64_t r = 0; r < kBand; r += kRows)
          write_totals(sums[r / kRows][t], out + t * matrix.rows + band + r);
      }
    }
  }

  /// Adds to `sums`, whose blocks are in the order of Isa::column. A panel is one block wide.
  static void add_transposed(const Matrix& matrix, int first_block, int blocks,
                             const float* const* rows, int count, float* sums) {
    constexpr int kVectors = 2;
    constexpr int64_t kDepth = 64;
    const int64_t stride = blocks * kBlock;
    const Tables& table = tables();
    for (int64_t row = 0; row < matrix.rows; row += kDepth) {
      const int64_t depth = at_most(kDepth, matrix.rows - row);
      for (int64_t block = 0; block < blocks; ++block) {
        Vector panel[kDepth][kSteps];
        for (int64_t r = 0; r < depth; ++r) {
          decode(table, matrix, (row + r) * matrix.blocks + first_block + block,
                 [&](int step) -> Vector& { return panel[r][step]; });
        }
        // Each block asks for its share of the next rows.
        for (int64_t r = block; r < kDepth; r += blocks)
          prefetch(matrix, (row + kDepth + r) * matrix.blocks + first_block, blocks);
        for_each_group<kSums / kVectors>(count, [&]<int kTokens>(int64_t first) {
          float* out = sums + first * stride + block * kBlock;
          for (int64_t step = 0; step < kSteps; step += kVectors) {
            accumulate<kVectors, kTokens>(
                depth, [&](int64_t r, int v) { return panel[r][step + v]; },
                [&](int64_t r, int t) { return Isa::broadcast(rows[first + t][row + r]); },
                [&](int v, int t) { return out + t * stride + (step + v) * kWidth; });
          }
        });
      }
    }
  }

 private:
  static void add_panel(const Matrix& matrix, int64_t row, int64_t block,
                        const void* const* operands, int count, Partials& sums) {
    const Tables& table = tables();
    const int64_t blocks = at_most(kRowBlocks, matrix.blocks - block);
    Vector panel[kRowBlocks * kSteps][kRows];
    for (int64_t r = 0; r < kRows; ++r) {
      const int64_t at = (row + r) * matrix.blocks + block;
      prefetch(matrix, at + kRows * matrix.blocks, blocks);
      for (int64_t b = 0; b < blocks; ++b)
        decode(table, matrix, at + b,
               [&](int step) -> Vector& { return panel[b * kSteps + step][r]; });
    }
    for_each_group<kSums / kRows>(count, [&]<int kTokens>(int64_t first) {
      const auto x = [&](int64_t k, int t) {
        return Isa::load(static_cast<const float*>(operands[first + t]) + block * kBlock +
                         k * kWidth);
      };
      accumulate<kTokens, kRows>(
          blocks * kSteps, x, [&](int64_t k, int r) { return panel[k][r]; },
          [&](int t, int r) { return sums[first + t][r]; });
    });
  }

  MXFOUR_INLINE static void write_totals(const float (&sums)[kRows][kWidth], float* out) {
    if constexpr (requires { Isa::four_totals(sums, out); }) {
      Isa::four_totals(sums, out);
    } else {
      for (int r = 0; r < kRows; ++r) out[r] = Isa::total(Isa::load(sums[r]));
    }
  }

  static int64_t at_most(int64_t most, int64_t value) { return value < most ? value : most; }

  static void prefetch(const Matrix& matrix, int64_t first, int64_t blocks) {
    for (int64_t at = first; at < first + blocks + 3; at += 4)
      __builtin_prefetch(matrix.codes + at * mxfp4::kBlockBytes, 0, 2);
    __builtin_prefetch(matrix.scales + first + blocks, 0, 2);
  }

  /// Decodes the whole block before it stores any, since a store could alias the codes.
  MXFOUR_INLINE static void decode(const Tables& table, const Matrix& matrix, int64_t at,
                                   auto place) {
    Vector steps[kSteps];
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step)
      steps[step] =
          Isa::decode(table, matrix.codes + at * mxfp4::kBlockBytes, matrix.scales[at], step);
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) place(step) = steps[step];
  }

  /// sum(i, j) += held(k, i) * passing(k, j) for each k in turn. The held side is the shorter.
  template <int kHeld, int kPassing>
  MXFOUR_INLINE static void accumulate(int64_t depth, auto held, auto passing, auto sum) {
    Vector sums[kPassing][kHeld];
    const auto for_each_sum = [&](auto visit) {
#pragma GCC unroll 24
      for (int n = 0; n < kHeld * kPassing; ++n) visit(n % kHeld, n / kHeld);
    };
    for_each_sum([&](int i, int j) { sums[j][i] = Isa::load(sum(i, j)); });
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k)
      for_each_sum(
          [&](int i, int j) { sums[j][i] = Isa::dot(sums[j][i], held(k, i), passing(k, j)); });
    for_each_sum([&](int i, int j) { Isa::store(sum(i, j), sums[j][i]); });
  }
};

}  // namespace mxfour::cpu
