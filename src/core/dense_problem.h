// Checked arguments of the dense projections, as the op hands them to a backend.
#pragma once

#include <cstdint>

#include "format/bf16.h"
#include "format/e4m3.h"
#include "format/e8m0.h"

namespace mxfour {

/// kTransposed is BF16 with a row for each input, as a backward pass finds a weight. kCompressed
/// and kTurned are ways in which a GPU's plan may read BF16.
enum class DenseFormat { kBf16, kF32, kFp8, kCompressed, kTransposed, kTurned };

MXFOUR_INLINE constexpr int element_bytes(DenseFormat format) {
  if (format == DenseFormat::kFp8) return 1;
  return format == DenseFormat::kF32 ? 4 : 2;
}

/// Rows in groups. Strides count bytes.
struct Grid3 {
  char* data;
  int64_t row_stride;
  int64_t group_stride;

  template <class T = char>
  [[nodiscard]] MXFOUR_INLINE T* row(int group, int64_t index) const {
    return reinterpret_cast<T*>(data + group * group_stride + index * row_stride);
  }
};

struct BlockScales {
  const void* data;
  bool are_bytes;  // E8M0, and otherwise FP32
  int shift;       // a block's side is 1 << shift
  int rows;        // of blocks, in a group
  int columns;

  /// By the indices of a block.
  [[nodiscard]] MXFOUR_INLINE float at(int group, int row, int column) const {
    const int64_t index = (int64_t{group} * rows + row) * columns + column;
    return are_bytes ? e8m0::decode(static_cast<const uint8_t*>(data)[index])
                     : static_cast<const float*>(data)[index];
  }
};

struct DenseMatrix {
  Grid3 values;
  int rows;
  BlockScales scales;
  const uint8_t* compressed;  // or null

  [[nodiscard]] MXFOUR_INLINE float at(DenseFormat format, int group, int row, int column) const {
    if (format == DenseFormat::kF32) return values.row<float>(group, row)[column];
    if (format != DenseFormat::kFp8) return to_float(values.row<Bf16>(group, row)[column]);
    return e4m3::decode(values.row<uint8_t>(group, row)[column]) *
           scales.at(group, row >> scales.shift, column >> scales.shift);
  }
};

struct DensePart {
  DenseMatrix weight;
  Grid3 out;
  Grid3 addend;      // FP32, or null
  const void* bias;  // or null
  bool out_is_f32;
  bool bias_is_f32;

  [[nodiscard]] MXFOUR_INLINE float bias_at(int group, int row) const {
    const int64_t index = int64_t{group} * weight.rows + row;
    if (bias == nullptr) return 0;
    return bias_is_f32 ? static_cast<const float*>(bias)[index]
                       : to_float(static_cast<const Bf16*>(bias)[index]);
  }

  /// `sum` includes the bias.
  MXFOUR_INLINE void store(int group, int token, int row, float sum) const {
    if (addend.data != nullptr) sum += addend.row<float>(group, token)[row];
    if (out_is_f32) {
      out.row<float>(group, token)[row] = sum;
    } else {
      out.row<Bf16>(group, token)[row] = to_bf16(sum);
    }
  }
};

struct DenseProblem {
  DenseFormat format;
  int groups;
  int columns;
  int tokens;
  Grid3 x;
  DensePart parts[2];  // the second has no rows if there is only one
  bool invariant;
  bool second_rides = false;
};

/// out[group][k][n] = weight[group][n][first + k], as BF16 or FP32.
struct TransposeProblem {
  DenseFormat format;
  int groups;
  DenseMatrix weight;
  int first;
  int count;
  Grid3 out;
  bool out_is_f32;
};

}  // namespace mxfour
