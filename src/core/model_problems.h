// Checked arguments of the small steps that only the model takes.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "core/attention_gradient_problem.h"
#include "core/score_problem.h"

namespace mxfour {

/// out[i] = multiplier * table[indices[i / copies]], and each row's turns if they are wanted.
struct LookUpProblem {
  int rows;
  int columns;  // a multiple of 8, or 0 for the turns alone
  int copies = 1;
  float multiplier;
  const Bf16* table;
  const int32_t* indices;  // the complement of a row of `drawn` stands for its token
  const Scored* drawn;
  Bf16* out;

  int pairs;  // or 0
  float amplitude;
  const int32_t* positions;
  Bf16* turns;
  float frequencies[kMaxHeadSize / 2];

  [[nodiscard]] MXFOUR_INLINE const Bf16* source(int64_t row) const {
    const int index = indices[row / copies];
    return table +
           int64_t{columns} * (index < 0 ? drawn[int64_t{~index} * kScoredARow].token : index);
  }

  MXFOUR_INLINE void write_turn(int64_t row, int pair) const {
    const float angle = static_cast<float>(positions[row]) * frequencies[pair];
    turns[2 * row * pairs + pair] = to_bf16(amplitude * cosf(angle));
    turns[(2 * row + 1) * pairs + pair] = to_bf16(amplitude * sinf(angle));
  }
};

/// out = sums + low . b, rounded once. Up to three projections lie side by side, each with its own
/// `rank` columns of `low`.
struct ExpandProblem {
  int tokens;
  int columns;
  int rank;
  int parts;
  int ends[2];  // of the first two projections, multiples of 32
  const float* sums;
  const float* low;  // [tokens][2][parts][rank]: from A's high parts, and from its low parts
  const float* b;    // [rank][columns]
  Bf16* out;

  [[nodiscard]] MXFOUR_INLINE float low_at(int64_t token, int column, int index) const {
    const int part = (column >= ends[0] ? 1 : 0) + (column >= ends[1] ? 1 : 0);
    const float* high = low + (2 * token * parts + part) * rank + index;
    return high[0] + high[int64_t{parts} * rank];
  }
};

/// From up to three projections' factors to a DenseLora.
struct JoinProblem {
  struct Part {
    const float* a;
    const float* b;
    int rank;
    int first;  // of its outputs
    int end;
  };

  int parts;
  int rank;
  int inputs;
  int outputs;
  Part given[3];
  Bf16* a;
  float* b;
  Bf16* spread_b;  // or null

  /// One of parts * rank rows. The columns are the inputs, and then the outputs.
  MXFOUR_INLINE void write(int64_t row, int column) const {
    const Part& part = given[row / rank];
    const int64_t index = row % rank;
    if (column < inputs) {
      const float value = index < part.rank ? part.a[index * inputs + column] : 0;
      a[row * inputs + column] = to_bf16(value);
      a[(row + int64_t{parts} * rank) * inputs + column] = to_bf16(value - round_bf16(value));
      return;
    }
    const int64_t output = column - inputs;
    const bool is_own = output >= part.first && output < part.end;
    const float value =
        is_own && index < part.rank ? part.b[(output - part.first) * part.rank + index] : 0;
    if (is_own) b[index * outputs + output] = value;
    if (spread_b != nullptr) spread_b[row * outputs + output] = to_bf16(value);
  }
};

/// out = x + scale * branch, rounded after both as in a norm.
struct AddProblem {
  int64_t count;  // a multiple of 8
  float scale;
  const Bf16* x;  // or null
  const Bf16* branch;
  Bf16* out;
};

/// Adds a hash of some memory to *sum.
struct ChecksumProblem {
  static constexpr int64_t kPieceBytes = int64_t{1} << 18;

  std::span<const std::span<const std::byte>> ranges;
  uint64_t* sum;

  /// Of the 16 bytes at this place in this range. The hashes add up in any order.
  static MXFOUR_INLINE uint64_t hash(int64_t range, int64_t place, uint64_t low, uint64_t high) {
    uint64_t value = (low + ((range << 40) + place) * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9;
    value = ((value ^ value >> 32) + high) * 0x94D049BB133111EB;
    return value ^ value >> 32;
  }

  /// Of the bytes after the last whole 16.
  static MXFOUR_INLINE uint64_t hash_of_tail(int64_t range, const std::byte* data, int64_t bytes) {
    uint64_t sum = 0;
    for (int64_t at = bytes / 16 * 16; at < bytes; ++at)
      sum += hash(range, at, static_cast<uint64_t>(data[at]), 1);
    return sum;
  }
};

}  // namespace mxfour
