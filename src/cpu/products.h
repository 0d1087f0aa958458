// The products of kernels.h, for an instruction set as isa.h describes it.
#pragma once

#include "cpu/attention_tile.h"
#include "cpu/dense_product.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"
#include "cpu/panels.h"

namespace mxfour::cpu {

template <class Isa>
class Products {
  using Element = typename Isa::Element;
  using Operand = typename Isa::Operand;
  using Sums = typename Isa::Sums;
  static constexpr int64_t kBlock = mxfp4::kBlock;
  static constexpr int64_t kBlockBytes = mxfp4::kBlockBytes;
  static constexpr int64_t kWidth = kBlock / Isa::kSteps;
  static constexpr int64_t kAhead = Isa::kBytesAhead / kBlockBytes;

 public:
  static void arrange(const Bf16* row, int columns, void* operand) {
    auto* out = static_cast<Element*>(operand);
    for (int first = 0; first < columns; first += kBlock) {
#pragma GCC unroll 32
      for (int i = 0; i < kBlock; ++i) convert(row[first + Isa::column(i)], out[first + i]);
    }
  }

  static void multiply(const Matrix& matrix, const void* const* operands, int count, float* sums) {
    if constexpr (Isa::kPanelsFrom != kNever) {
      if (count >= Isa::kPanelsFrom) return Panels<Isa>::multiply(matrix, operands, count, sums);
    }
    for_each_group<Isa::kTokens>(count, [&]<int kTokens>(int64_t first) {
      constexpr int kRows = kTokens <= 2 ? 4 : Isa::kRows;  // enough sums to hide their latency
      for (int64_t row = 0; row < matrix.rows / kRows; ++row) {
        multiply_tile<kTokens, kRows>(matrix, row, operands + first,
                                      sums + first * matrix.rows + row, first == 0);
      }
    });
  }

  static void multiply_transposed(const Matrix& matrix, int first_block, int blocks,
                                  const float* const* rows, int count, float* sums) {
    const int64_t stride = blocks * kBlock;
    memset(sums, 0, count * stride * sizeof(float));
    add_transposed(matrix, first_block, blocks, rows, count, sums);
    for (float* block = sums; block < sums + count * stride; block += kBlock) {
      float ordered[kBlock];
#pragma GCC unroll 32
      for (int i = 0; i < kBlock; ++i) ordered[Isa::column(i)] = block[i];
      memcpy(block, ordered, sizeof ordered);
    }
  }

  static float dot(const float* a, const float* b, int columns) {
    Sums sums[Isa::kSteps] = {};
    for (int64_t first = 0; first < columns; first += kBlock) {
#pragma GCC unroll 8
      for (int step = 0; step < Isa::kSteps; ++step) {
        const int64_t at = first + step * kWidth;
        sums[step] = Isa::dot(sums[step], Isa::load(a + at), Isa::load(b + at));
      }
    }
    for (int step = 1; step < Isa::kSteps; ++step) sums[0] += sums[step];
    return Isa::total(sums[0]);
  }

  static void add_rows(const float* const* rows, const float* multiples, int count, int first,
                       int columns, float* out) {
    for (int64_t column = 0; column < columns; column += kBlock) {
      Sums sums[Isa::kSteps] = {};
      for (int r = 0; r < count; ++r) {
        const float* row = rows[r] + first + column;
#pragma GCC unroll 8
        for (int step = 0; step < Isa::kSteps; ++step) {
          sums[step] =
              Isa::dot(sums[step], Isa::load(row + step * kWidth), Isa::broadcast(multiples[r]));
        }
      }
#pragma GCC unroll 8
      for (int step = 0; step < Isa::kSteps; ++step) {
        float* to = out + column + step * kWidth;
        Isa::store(to, Isa::load(to) + sums[step]);
      }
    }
  }

 private:
  static void convert(Bf16 from, Bf16& to) { to = from; }
  static void convert(Bf16 from, float& to) { to = to_float(from); }

  /// A tile's rows lie far apart, so that each goes through the matrix as a stream of its own.
  /// `cold` says that the weights still come from memory.
  template <int kTokens, int kRows>
  static void multiply_tile(const Matrix& matrix, int64_t row, const void* const* operands,
                            float* out, bool cold) {
    const Tables& table = tables();
    const int64_t blocks = matrix.blocks;
    const uint8_t* codes = matrix.codes + row * blocks * kBlockBytes;
    const uint8_t* scales = matrix.scales + row * blocks;
    const int64_t row_step = matrix.rows / kRows;
    const int64_t step = row_step * blocks;
    Sums sums[kRows][kTokens] = {};
    for (int64_t block = 0; block < blocks; ++block) {
      if (cold) {  // the rows take turns
        const int64_t ahead = block % kRows * step + block + kAhead;
        __builtin_prefetch(codes + ahead * kBlockBytes);
        __builtin_prefetch(scales + ahead + kAhead);
      }
      // With few tokens, a row at a time: sharing their loads is not worth the registers.
      constexpr int kTogether = kTokens <= 2 ? 1 : kRows;
#pragma GCC unroll 4
      for (int r = 0; r < kRows; r += kTogether) {
        add_products<kTokens, kTogether>(table, codes + r * step * kBlockBytes, scales + r * step,
                                         step, block, operands, sums + r);
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) out[t * matrix.rows + r * row_step] = Isa::total(sums[r][t]);
    }
  }

  template <int kTokens, int kRows>
  MXFOUR_INLINE static void add_products(const Tables& table, const uint8_t* codes,
                                         const uint8_t* scales, int64_t stride, int64_t block,
                                         const void* const* operands, Sums (*sums)[kTokens]) {
#pragma GCC unroll 8
    for (int step = 0; step < Isa::kSteps; ++step) {
      Operand weights[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const int64_t at = r * stride + block;
        weights[r] = Isa::decode(table, codes + at * kBlockBytes, scales[at], step);
      }
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Operand x =
            Isa::load(static_cast<const Element*>(operands[t]) + block * kBlock + step * kWidth);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sums[r][t] = Isa::dot(sums[r][t], weights[r], x);
      }
    }
  }

  static void add_transposed(const Matrix& matrix, int first_block, int blocks,
                             const float* const* rows, int count, float* sums) {
    if constexpr (Isa::kPanelsFrom != kNever) {
      if (count >= Isa::kPanelsFrom)
        return Panels<Isa>::add_transposed(matrix, first_block, blocks, rows, count, sums);
    }
    // Few enough rows of the matrix that their cache lines last from one block to the next.
    constexpr int64_t kDepth = 32;
    const int64_t stride = blocks * kBlock;
    for (int64_t row = 0; row < matrix.rows; row += kDepth) {
      for_each_group<Isa::kTokens * Isa::kRows / Isa::kSteps>(
          count, [&]<int kTokens>(int64_t first) {
            for (int64_t block = 0; block < blocks; ++block) {
              add_block<kTokens, kDepth>(matrix, row, first_block + block, rows + first,
                                         sums + first * stride + block * kBlock, stride,
                                         first == 0 && (block % 4 == 0 || block == blocks - 1));
            }
          });
    }
  }

  template <int kTokens, int64_t kDepth>
  static void add_block(const Matrix& matrix, int64_t first_row, int64_t block,
                        const float* const* rows, float* out, int64_t stride, bool cold) {
    const Tables& table = tables();
    Sums sums[kTokens][Isa::kSteps];
    const auto for_each_sum = [&](auto visit) {
#pragma GCC unroll 16
      for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
        for (int step = 0; step < Isa::kSteps; ++step) visit(t, step);
      }
    };
    for_each_sum(
        [&](int t, int step) { sums[t][step] = Isa::load(out + t * stride + step * kWidth); });
    for (int64_t row = first_row; row < first_row + kDepth; ++row) {
      const int64_t at = row * matrix.blocks + block;
      if (cold) {
        __builtin_prefetch(matrix.codes + (at + kDepth * matrix.blocks) * kBlockBytes, 0, 2);
        __builtin_prefetch(matrix.scales + at + kDepth * matrix.blocks, 0, 2);
      }
      Operand weights[Isa::kSteps];
#pragma GCC unroll 4
      for (int step = 0; step < Isa::kSteps; ++step) {
        weights[step] =
            Isa::decode(table, matrix.codes + at * kBlockBytes, matrix.scales[at], step);
      }
      for_each_sum([&](int t, int step) {
        sums[t][step] = Isa::dot(sums[t][step], weights[step], Isa::broadcast(rows[t][row]));
      });
    }
    for_each_sum(
        [&](int t, int step) { Isa::store(out + t * stride + step * kWidth, sums[t][step]); });
  }
};

template <class Forward, class Backward = Forward>
constexpr Kernels make_kernels(const char* name,
                               decltype(Kernels::multiply) multiply = Products<Forward>::multiply) {
  return {name,
          sizeof(typename Forward::Element),
          Products<Forward>::arrange,
          multiply,
          Products<Backward>::multiply_transposed,
          Products<Backward>::dot,
          Products<Backward>::add_rows,
          DenseProduct<Backward>::multiply,
          AttentionTile<Backward>::add,
          AttentionTile<Backward>::meet};
}

}  // namespace mxfour::cpu
