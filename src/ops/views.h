// Other views of tensors.
#pragma once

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

/// The first columns of rows [T, N].
inline Tensor columns_of(Tensor rows, int64_t count) {
  rows.shape[1] = count;
  return rows;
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

}  // namespace mxfour
