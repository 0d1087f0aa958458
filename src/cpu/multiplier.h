// Spreads a product over threads: slots sorted by expert, cut into pieces that fit the caches.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "core/parallel.h"
#include "core/problem.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {

class Multiplier {
 public:
  /// The most outputs in one piece. DeepSeek's largest block is 128 activations, or 256 outputs.
  static constexpr int kOutputs = 256;

  /// Sets *status, if given, when an id is invalid.
  Multiplier(const Slots& slots, int32_t* status, const Context& context);

  /// A slot's sums for the outputs from `first` on.
  struct Piece {
    int expert;
    int slot;
    int first;
    int count;
    float* sums;
  };

  /// Calls finish(piece) for all of each local slot's operand_of(slot) times its expert's matrix.
  template <class OperandOf, class Finish>
  void forward(const Matrices& weights, const OperandOf& operand_of, const Finish& finish) const {
    run<const void*>(
        weights, weights.shape.rows, operand_of, finish,
        [&](Matrix matrix, int first, int count, const void* const* in, int rows, float* sums) {
          matrix.codes += first * matrix.blocks * mxfp4::kBlockBytes;
          matrix.scales += first * matrix.blocks;
          matrix.rows = count;
          kernels_->multiply(matrix, in, rows, sums);
        });
  }

  /// Likewise with the transposed matrix, and rows of plain FP32.
  template <class RowOf, class Finish>
  void backward(const Matrices& weights, const RowOf& row_of, const Finish& finish) const {
    run<const float*>(weights, weights.shape.columns, row_of, finish,
                      [&](const Matrix& matrix, int first, int count, const float* const* in,
                          int rows, float* sums) {
                        kernels_->multiply_transposed(matrix, first / mxfp4::kBlock,
                                                      count / mxfp4::kBlock, in, rows, sums);
                      });
  }

  /// Writes columns [first, first + count) of an operand. Its row has room for FP32.
  void arrange(const Bf16* values, int first, int count, float* operand) const {
    kernels_->arrange(
        values, count,
        reinterpret_cast<char*>(operand) + ptrdiff_t{first} * kernels_->operand_bytes);
  }

  [[nodiscard]] const Kernels& kernels() const { return *kernels_; }

  /// The local slots, by expert and then by slot.
  [[nodiscard]] const std::vector<int>& sorted() const { return sorted_; }
  [[nodiscard]] std::span<const int> slots_of(int expert) const;

 private:
  struct Run {
    int expert;
    int first;
    int rows;
  };

  template <class Input, class InputOf, class Finish, class Multiply>
  void run(const Matrices& weights, int64_t outputs, const InputOf& input_of, const Finish& finish,
           const Multiply& multiply) const {
    const int64_t slabs = ceil_div(outputs, kOutputs);
    const int64_t blocks = weights.shape.columns / mxfp4::kBlock;
    parallel_for(*threads_, std::ssize(runs_) * slabs, [&](int64_t task) {
      const Run& run = runs_[task / slabs];
      const auto first = static_cast<int>(task % slabs * kOutputs);
      const auto count = static_cast<int>(std::min<int64_t>(kOutputs, outputs - first));
      const uint8_t* codes = weights.data + run.expert * weights.stride;
      const Matrix matrix{codes, codes + weights.shape.rows * blocks * mxfp4::kBlockBytes,
                          weights.shape.rows, blocks};

      std::array<Input, kRunRows> inputs{};
      for (int i = 0; i < run.rows; ++i) inputs[i] = input_of(sorted_[run.first + i]);
      alignas(64) float sums[kRunRows * kOutputs];
      multiply(matrix, first, count, inputs.data(), run.rows, sums);
      for (int64_t i = 0; i < run.rows; ++i) {
        finish(Piece{run.expert, sorted_[run.first + i], first, count, sums + i * count});
      }
    });
  }

  const Kernels* kernels_;
  const Threads* threads_;
  std::vector<int> sorted_;
  std::vector<Run> runs_;
};

}  // namespace mxfour::cpu
