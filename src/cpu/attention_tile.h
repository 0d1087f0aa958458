// One tile of the attention in either direction, for an instruction set as isa.h describes it.
#pragma once

#include "cpu/isa.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {

template <class Isa>
class AttentionTile {
  using Sums = typename Isa::Sums;
  static constexpr int64_t kLanes = kPageTokens;
  static constexpr int64_t kWidth = kLanes / Isa::kSteps;
  static constexpr int kRows = Isa::kRegisters * 3 / 4 / Isa::kSteps;
  static_assert(kLanes == mxfp4::kBlock);

 public:
  static void add(const KeyTile& tile, AttendingRows& rows) {
    alignas(64) float wide[kPageTokens * kMaxHeadSize];
    alignas(64) float scores[kHostChunkRows][kTileKeys];
    const int64_t page_values = int64_t{kPageTokens} * rows.size;
    for (int page = tile.first_page; page < tile.end_page; ++page) {
      widen(tile.pages[page], page_values, wide);
      multiply<false>(rows.queries[0], kMaxHeadSize, rows.size, wide, kLanes, rows.count,
                      scores[0] + page * kLanes, kTileKeys);
    }
    for (int row = 0; row < rows.count; ++row) weigh(tile, rows, row, scores[row]);
    for (int page = tile.first_page; page < tile.end_page; ++page) {
      widen(tile.pages[page] + page_values, page_values, wide);
      for (int64_t column = 0; column < rows.size; column += kLanes) {
        multiply<true>(scores[0] + page * kLanes, kTileKeys, kPageTokens, wide + column, rows.size,
                       rows.count, rows.sums[0] + column, kMaxHeadSize);
      }
    }
  }

  static void meet(GradientTile other, int first_row, OwnTile& own) {
    alignas(64) float wide[2][kTileRows * kMaxHeadSize];
    alignas(64) float pairs[2][kTileRows][kTileRows];  // scores, and their weights' gradients
    const int64_t values = int64_t{kTileRows} * own.size;
    for (int which = 0; which < 2; ++which) {
      widen(other.operands + which * values, values, wide[which]);
      for (int64_t lane = 0; lane < kTileRows; lane += kLanes) {
        multiply<false>(wide[which], own.size, own.size, own.operands[which][0] + lane, kTileRows,
                        kTileRows, pairs[which][0] + lane, kTileRows);
      }
    }
    const auto* figures = reinterpret_cast<const float*>(other.operands + 2 * values);
    for (int row = 0; row < kTileRows; ++row) {
      const float log_total = own.side == kKeys ? figures[row] : 0;
      const float dot = own.side == kKeys ? figures[kTileRows + row] : 0;
      for (int i = 0; i < kTileRows; ++i) {
        const bool is_seen = static_cast<uint32_t>(own.last_seen[i] - first_row - row) < own.width;
        const float exponent = pairs[0][row][i] * own.scale - (own.log_totals[i] + log_total);
        pairs[0][row][i] = power(is_seen ? exponent : -INFINITY);
        pairs[1][row][i] = pairs[0][row][i] * (pairs[1][row][i] - (own.dots[i] + dot));
      }
    }
    for (int which = 0; which < (own.side == kKeys ? 2 : 1); ++which) {
      for (int64_t lane = 0; lane < kTileRows; lane += kLanes) {
        multiply<true>(wide[which], 1, kTileRows, pairs[1 - which][0] + lane, kTileRows, own.size,
                       own.sums[which][0] + lane, kTileRows, own.size);
      }
    }
  }

 private:
  static void widen(const Bf16* from, int64_t count, float* to) {
    for (int64_t i = 0; i < count; ++i) to[i] = to_float(from[i]);
  }

  /// out[r][0 .. 32) = a[r] . b, added to what is there if kAdds, in the order of the depth.
  template <bool kAdds>
  static void multiply(const float* a, int64_t a_stride, int depth, const float* b,
                       int64_t b_stride, int count, float* out, int64_t out_stride,
                       int64_t a_step = 1) {
    for_each_group<kRows>(count, [&]<int kOwn>(int64_t first) {
      Sums sums[kOwn][Isa::kSteps] = {};
      const auto for_each_sum = [&](auto visit) {
#pragma GCC unroll 32
        for (int i = 0; i < kOwn * Isa::kSteps; ++i) visit(i / Isa::kSteps, i % Isa::kSteps);
      };
      const auto at = [&](int r, int step) {
        return out + (first + r) * out_stride + step * kWidth;
      };
      if constexpr (kAdds)
        for_each_sum([&](int r, int step) { sums[r][step] = Isa::load(at(r, step)); });
      for (int k = 0; k < depth; ++k) {
        for_each_sum([&](int r, int step) {
          sums[r][step] = Isa::dot(sums[r][step], Isa::load(b + k * b_stride + step * kWidth),
                                   Isa::broadcast(a[(first + r) * a_stride + k * a_step]));
        });
      }
      for_each_sum([&](int r, int step) { Isa::store(at(r, step), sums[r][step]); });
    });
  }

  /// 2^x for x <= 0, within 3e-7, and exactly 0 from -127 down. The compiler vectorises it.
  MXFOUR_INLINE static float power(float x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the last bits
    const float bounded = x < -127 ? -127 : x;
    const float shifted = bounded + kRounder;
    const float rest = bounded - (shifted - kRounder);
    float value = 1.32764719e-3F;
    constexpr float kTerms[] = {9.67554133e-3F, 5.55071327e-2F, 0.240221197F, 0.693146967F, 1};
    for (const float term : kTerms) value = value * rest + term;
    return value * from_bits(to_bits(shifted) << 23);
  }

  /// Turns a row's scores into weights, and brings its state under the new largest score.
  static void weigh(const KeyTile& tile, AttendingRows& rows, int row, float* scores) {
    const int first = tile.first_page * kPageTokens;
    const int end = tile.end_page * kPageTokens;
    const int newest = rows.positions[row] - tile.first_key;
    float tops[kLanes];
    for (float& top : tops) top = kNoScore;
    for (int key = first; key < end; key += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        const bool is_seen = static_cast<uint32_t>(newest - key - i) < rows.window;
        const float score = is_seen ? scores[key + i] * rows.scale : -INFINITY;
        scores[key + i] = score;
        tops[i] = score > tops[i] ? score : tops[i];
      }
    }
    float largest = rows.largest[row];
    for (const float top : tops) largest = top > largest ? top : largest;
    float* totals = rows.totals[row];
    if (largest != rows.largest[row]) {
      const float factor = power(rows.largest[row] - largest);
      for (int i = 0; i < kLanes; ++i) totals[i] *= factor;
      for (int i = 0; i < rows.size; ++i) rows.sums[row][i] *= factor;
      rows.largest[row] = largest;
    }
    for (int key = first; key < end; ++key) scores[key] = power(scores[key] - largest);
    for (int key = first; key < end; key += kLanes) {
      for (int i = 0; i < kLanes; ++i) totals[i] += scores[key + i];
    }
  }
};

}  // namespace mxfour::cpu
