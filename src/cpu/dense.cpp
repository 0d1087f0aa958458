// The dense projections: the tokens are widened to FP32 once, and the weights in registers.
#include "cpu/dense.h"

#include <algorithm>
#include <cstring>

#include "core/parallel.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {
namespace {

constexpr int kTaskRows = 64;
constexpr int kTaskTokens = 48;
constexpr int kFewTokens = 8;

int64_t padded(int64_t columns) { return round_up(columns, 32) + kDensePadding; }

/// Some rows of one weight, and some tokens.
struct Task {
  const DensePart& part;
  int group;
  int first_row;
  int rows;
  int first_token;
  int tokens;
};

void run(const Kernels& kernels, const DenseProblem& problem, const float* x, const Task& task) {
  const int64_t stride = padded(problem.columns);
  x += (int64_t{task.group} * problem.tokens + task.first_token) * stride;
  // A tile's rows lie far apart, as memory serves four long streams a third faster than one.
  const int tiles = ceil_div(task.rows, kDenseRows);
  float sums[kTaskRows / kDenseRows][kTaskTokens][kDenseRows];
  for (int tile = 0; tile < tiles; ++tile)
    std::fill_n(sums[tile][0], task.tokens * kDenseRows, 0.0F);
  const auto add = [&](int tile, int column) {
    const int row = task.first_row + tile;
    kernels.multiply_dense({problem.format, &task.part.weight, task.group, row, tiles, column,
                            std::min(kDenseColumns, problem.columns - column)},
                           x + column, stride, task.tokens, sums[tile][0]);
  };
  // Each sum gets its parts in the same order either way. Few tokens read the weights as they lie,
  // and many keep their own columns in the cache.
  const int segments = ceil_div(problem.columns, kDenseColumns);
  for (int i = 0; i < tiles * segments; ++i) {
    if (task.tokens <= kFewTokens) {
      add(i / segments, i % segments * kDenseColumns);
    } else {
      add(i % tiles, i / tiles * kDenseColumns);
    }
  }
  for (int token = 0; token < task.tokens; ++token) {
    for (int r = 0; r < kDenseRows; ++r) {
      for (int tile = 0; tile < std::min(tiles, task.rows - r * tiles); ++tile) {
        const int row = task.first_row + r * tiles + tile;
        task.part.store(task.group, task.first_token + token, row,
                        sums[tile][token][r] + task.part.bias_at(task.group, row));
      }
    }
  }
}

constexpr int kSquare = 8;

/// Of BF16 values. Interleaving the two halves of the lines three times transposes them.
void transpose_square(const TransposeProblem& problem, int group, int row, int column) {
  using Line = uint16_t __attribute__((vector_size(2 * kSquare)));
  Line lines[kSquare];
  for (int i = 0; i < kSquare; ++i) {
    memcpy(&lines[i], problem.weight.values.row<Bf16>(group, row + i) + problem.first + column,
           sizeof(Line));
  }
  for (int round = 0; round < 3; ++round) {
    Line mixed[kSquare];
    for (size_t i = 0; i < kSquare / 2; ++i) {
      const Line first = lines[i];
      const Line second = lines[i + kSquare / 2];
      mixed[2 * i] = __builtin_shufflevector(first, second, 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(first, second, 4, 12, 5, 13, 6, 14, 7, 15);
    }
    memcpy(lines, mixed, sizeof lines);
  }
  for (int i = 0; i < kSquare; ++i)
    memcpy(static_cast<void*>(problem.out.row<Bf16>(group, column + i) + row), &lines[i],
           sizeof(Line));
}

}  // namespace

int64_t dense_workspace_bytes(int64_t rows, int64_t columns) {
  return rows * padded(columns) * int64_t{sizeof(float)};
}

void dense(const DenseProblem& problem, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  auto* x = reinterpret_cast<float*>(context.workspace.data());
  const int64_t stride = padded(problem.columns);
  parallel_for(context.threads, int64_t{problem.groups} * problem.tokens, [&](int64_t index) {
    const Bf16* row = problem.x.row<Bf16>(index / problem.tokens, index % problem.tokens);
    float* end = std::transform(row, row + problem.columns, x + index * stride,
                                [](Bf16 value) { return to_float(value); });
    std::fill(end, x + (index + 1) * stride, 0);
  });
  for (const DensePart& part : problem.parts) {
    const int64_t tiles = ceil_div(part.weight.rows, kTaskRows);
    const int64_t batches = ceil_div(problem.tokens, kTaskTokens);
    parallel_for(context.threads, problem.groups * batches * tiles, [&](int64_t index) {
      const auto row = static_cast<int>(index % tiles * kTaskRows);
      const auto token = static_cast<int>(index / tiles % batches * kTaskTokens);
      run(kernels, problem, x,
          {part, static_cast<int>(index / tiles / batches), row,
           std::min(kTaskRows, part.weight.rows - row), token,
           std::min(kTaskTokens, problem.tokens - token)});
    });
  }
}

void transpose(const TransposeProblem& problem, Device /*device*/, const Context& context) {
  constexpr int kSide = 32;
  const DenseMatrix& weight = problem.weight;
  const int64_t bands = ceil_div(weight.rows, kSide);
  parallel_for(context.threads, problem.groups * bands, [&](int64_t index) {
    const auto group = static_cast<int>(index / bands);
    const auto first = static_cast<int>(index % bands * kSide);
    const bool only_moves =
        problem.format == DenseFormat::kBf16 && !problem.out_is_f32 && first + kSide <= weight.rows;
    int column = 0;
    for (; only_moves && column + kSquare <= problem.count; column += kSquare) {
      for (int row = first; row < first + kSide; row += kSquare)
        transpose_square(problem, group, row, column);
    }
    for (; column < problem.count; ++column) {
      for (int row = first; row < std::min(first + kSide, weight.rows); ++row) {
        const float value = weight.at(problem.format, group, row, problem.first + column);
        if (problem.out_is_f32) {
          problem.out.row<float>(group, column)[row] = value;
        } else {
          problem.out.row<Bf16>(group, column)[row] = to_bf16(value);
        }
      }
    }
  });
}

}  // namespace mxfour::cpu
