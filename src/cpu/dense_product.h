// One tile of a dense projection, for an instruction set as isa.h describes it.
#pragma once

#include "cpu/isa.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {

template <class Isa>
class DenseProduct {
  using Sums = typename Isa::Sums;
  static constexpr int64_t kBlock = mxfp4::kBlock;
  static constexpr int64_t kWidth = kBlock / Isa::kSteps;
  static constexpr int64_t kAhead = Isa::kBytesAhead / sizeof(Bf16);
  static constexpr int kTokens = Isa::kRegisters * 3 / 4 / kDenseRows;

 public:
  /// A few tokens widen BF16 weights as they come from memory. Many share a widened copy.
  static void multiply(const DenseTile& tile, const float* x, int64_t stride, int tokens,
                       float* out) {
    const int columns = round_up(tile.columns, kBlock);
    const auto row_of = [&](int r) {
      const int row = tile.first_row + r * tile.row_step;
      return row < tile.matrix->rows ? row : tile.first_row;
    };
    if (tokens <= kTokens && tile.format == DenseFormat::kBf16 && columns == tile.columns) {
      const Bf16* rows[kDenseRows];
      for (int r = 0; r < kDenseRows; ++r)
        rows[r] = tile.matrix->values.row<Bf16>(tile.group, row_of(r)) + tile.first_column;
      return accumulate(columns, x, stride, tokens, out, [&](int r, int64_t block, int64_t k) {
        if (k == 0) __builtin_prefetch(rows[r] + block + kAhead);
        return Isa::widen(rows[r] + block + k);
      });
    }
    if (tile.format == DenseFormat::kF32 && columns == tile.columns) {
      const float* rows[kDenseRows];
      for (int r = 0; r < kDenseRows; ++r)
        rows[r] = tile.matrix->values.row<float>(tile.group, row_of(r)) + tile.first_column;
      const int64_t next = tile.matrix->values.row_stride / sizeof(float);  // the next tile's row
      return accumulate(columns, x, stride, tokens, out, [&](int r, int64_t block, int64_t k) {
        if (k % 16 == 0) __builtin_prefetch(rows[r] + next + block + k, 0, 2);
        return Isa::load(rows[r] + block + k);
      });
    }
    alignas(64) float weights[kDenseRows][kDenseColumns + kDensePadding];
    for (int r = 0; r < kDenseRows; ++r) {
      widen(tile, row_of(r), weights[r]);
      for (int k = tile.columns; k < columns; ++k) weights[r][k] = 0;
    }
    accumulate(columns, x, stride, tokens, out,
               [&](int r, int64_t block, int64_t k) { return Isa::load(weights[r] + block + k); });
  }

 private:
  static void accumulate(int columns, const float* x, int64_t stride, int tokens, float* out,
                         auto weights) {
    for_each_group<kTokens>(tokens, [&]<int kOwn>(int64_t first) {
      Sums sums[kDenseRows][kOwn] = {};
      const auto for_each_sum = [&](auto visit) {
#pragma GCC unroll 32
        for (int i = 0; i < kDenseRows * kOwn; ++i) visit(i / kOwn, i % kOwn);
      };
      for (int64_t block = 0; block < columns; block += kBlock) {
#pragma GCC unroll 8
        for (int64_t k = 0; k < kBlock; k += kWidth) {
          Sums weight{};
          for_each_sum([&](int r, int t) {
            if (t == 0) weight = weights(r, block, k);
            sums[r][t] =
                Isa::dot(sums[r][t], weight, Isa::load(x + (first + t) * stride + block + k));
          });
        }
      }
      for_each_sum(
          [&](int r, int t) { out[(first + t) * kDenseRows + r] += Isa::total(sums[r][t]); });
    });
  }

  static void widen(const DenseTile& tile, int row, float* out) {
    const auto& [values, rows, scales, compressed] = *tile.matrix;
    const int columns = tile.columns;
    if (tile.format == DenseFormat::kF32) {
      memcpy(out, values.row<float>(tile.group, row) + tile.first_column, columns * sizeof(float));
    } else if (tile.format == DenseFormat::kBf16) {
      const Bf16* in = values.row<Bf16>(tile.group, row) + tile.first_column;
      for (int k = 0; k < columns; ++k) out[k] = to_float(in[k]);
    } else {
      const uint8_t* in = values.row<uint8_t>(tile.group, row) + tile.first_column;
      for (int k = 0; k < columns; ++k) out[k] = e4m3::decode(in[k]);
      for (int first = 0; first < columns; first += kBlock) {
        const float scale =
            scales.at(tile.group, row >> scales.shift, (tile.first_column + first) >> scales.shift);
        for (int k = first; k < first + kBlock && k < columns; ++k) out[k] *= scale;
      }
    }
  }
};

}  // namespace mxfour::cpu
