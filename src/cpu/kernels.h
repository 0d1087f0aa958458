// The CPU's products, once for each instruction set.
//
// The two with packed weights read the checkpoint's own layout and decode as they go. A sum's
// order depends on the instruction set alone, never on how many rows are multiplied together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/attention_gradient_problem.h"
#include "core/dense_problem.h"
#include "format/mxfp4.h"

namespace mxfour::cpu {

using Matrix = mxfp4::View<const uint8_t>;

/// The most rows of activations in one call of a packed product.
constexpr int kRunRows = 48;

constexpr int kDenseRows = 4;
constexpr int kDenseColumns = 1024;
constexpr int kDensePadding = 16;  // after each row of FP32, or powers of two would share a set

/// kDenseRows rows of a dense weight, as far as it has them, and up to kDenseColumns columns.
struct DenseTile {
  DenseFormat format;
  const DenseMatrix* matrix;
  int group;
  int first_row;
  int row_step;
  int first_column;
  int columns;
};

constexpr int kTilePages = 4;
constexpr int kTileKeys = kTilePages * kPageTokens;

/// One KV head's pages from `first_page` to `end_page`, of a tile that begins at `first_key`.
struct KeyTile {
  int first_key;
  int first_page;
  int end_page;
  const Bf16* pages[kTilePages];
};

/// A chunk's queries, and the state of their online softmax.
struct alignas(64) AttendingRows {
  float queries[kHostChunkRows][kMaxHeadSize];
  float sums[kHostChunkRows][kMaxHeadSize];
  float totals[kHostChunkRows][kPageTokens];  // by a key's place in its page
  float largest[kHostChunkRows];
  int positions[kHostChunkRows];
  int count;
  int size;
  uint32_t window;
  float scale;
};

/// A tile of the attention's backward pass, with its rows side by side, and its sums.
struct alignas(64) OwnTile {
  float operands[2][kMaxHeadSize][kTileRows];
  float sums[2][kMaxHeadSize][kTileRows];  // from the scores' gradients, and from the weights
  float log_totals[kTileRows];             // these two are zeros on the keys' side
  float dots[kTileRows];
  int last_seen[kTileRows];
  Side side;
  int size;
  uint32_t width;
  float scale;
};

struct Kernels {
  const char* name;

  /// Rewrites a row of activations as `multiply` reads it.
  int operand_bytes;
  void (*arrange)(const Bf16* row, int columns, void* operand);

  /// sums[r * matrix.rows + n] = operands[r] . matrix[n], for `count` operands.
  void (*multiply)(const Matrix& matrix, const void* const* operands, int count, float* sums);

  /// sums[r * 32 * blocks + k] = sum over n of rows[r][n] * matrix[n][32 * first_block + k].
  void (*multiply_transposed)(const Matrix& matrix, int first_block, int blocks,
                              const float* const* rows, int count, float* sums);

  /// For low-rank updates. `columns` is a multiple of 32.
  float (*dot)(const float* a, const float* b, int columns);

  /// sums[k] += sum over r of multiples[r] * rows[r][first + k].
  void (*add_rows)(const float* const* rows, const float* multiples, int count, int first,
                   int columns, float* sums);

  /// sums[t * kDenseRows + n] += x[t * stride ...] . tile[n]. Zeros pad `x` to a multiple of 32.
  void (*multiply_dense)(const DenseTile& tile, const float* x, int64_t stride, int tokens,
                         float* sums);

  void (*attend)(const KeyTile& tile, AttendingRows& rows);

  /// Adds to a tile's sums for one of the other side, which begins at `first_row`.
  void (*meet)(GradientTile other, int first_row, OwnTile& own);
};

extern const Kernels kAmx;
extern const Kernels kAvx512Bf16;
extern const Kernels kAvx512;
extern const Kernels kAvx2;
extern const Kernels kAvx2Int8;
extern const Kernels kPortable;

/// Those that this processor can run, fastest first. One that rounds activations comes last.
const std::vector<const Kernels*>& supported_kernels();

/// One of those.
const Kernels& kernels_named(const std::string& name);

/// Each scale byte's sixteen values. Where one overflows, validation has refused the code.
struct alignas(64) Tables {
  float values[256][16];
  Bf16 bf16_values[256][32];       // twice over, so that a fifth index bit does not matter
  uint8_t bf16_bytes[256][2][16];  // the low bytes, then the high ones
};

const Tables& tables();

/// At least so many bytes that only this thread uses, on a cache line. They last until its next
/// call.
void* thread_scratch(int64_t bytes);

}  // namespace mxfour::cpu
