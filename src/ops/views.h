// Other views of tensors.
#pragma once

#include "core/dense_problem.h"
#include "mxfour/tensor.h"

namespace mxfour {

/// Of a contiguous tensor.
inline Tensor reshaped(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return Tensor::dense(tensor.data, tensor.dtype, shape, tensor.device);
}

/// Part of the first axis.
inline Tensor rows_of(Tensor tensor, int64_t first, int64_t count) {
  if (tensor.data != nullptr)
    tensor.data = tensor.as<char>() + first * tensor.strides[0] * element_bytes(tensor.dtype);
  tensor.shape[0] = count;
  return tensor;
}

/// Some columns of rows [T, N].
inline Tensor columns_of(Tensor rows, int64_t count, int64_t first = 0) {
  if (rows.data != nullptr) rows.data = rows.as<char>() + first * element_bytes(rows.dtype);
  rows.shape[1] = count;
  return rows;
}

/// Contiguous rows [T, N] as [T, N / size, size].
inline Tensor in_groups_of(const Tensor& rows, int64_t size) {
  return reshaped(rows, {rows.shape[0], rows.shape[1] / size, size});
}

/// Rows [T, N] as the one group that the dense products take.
inline Tensor in_one_group(Tensor rows) {
  rows.rank = 3;
  rows.shape = {rows.shape[0], 1, rows.shape[1]};
  rows.strides = {rows.strides[0], rows.strides[0], 1};
  return rows;
}

inline Tensor as_one_matrix(const Tensor& weight) {
  return reshaped(weight, {1, weight.shape[0], weight.shape[1]});
}

/// To BF16, from as many of the first columns as `out` has rows.
inline TransposeProblem transposing(const Tensor& rows, const Tensor& out) {
  const auto grid = [](const Tensor& tensor) {
    return Grid3{tensor.as<char>(), tensor.strides[0] * element_bytes(tensor.dtype), 0};
  };
  return {rows.dtype == DType::kFloat32 ? DenseFormat::kF32 : DenseFormat::kBf16,
          1,
          {grid(rows), static_cast<int>(rows.shape[0]), {}, nullptr},
          0,
          static_cast<int>(out.shape[0]),
          grid(out),
          false};
}

}  // namespace mxfour
