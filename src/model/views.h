// Other views of contiguous tensors.
#pragma once

#include "mxfour/tensor.h"

namespace mxfour::model {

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

/// Rows [T, N] as the one group that the dense products take.
inline Tensor in_one_group(const Tensor& rows) {
  return reshaped(rows, {rows.shape[0], 1, rows.shape[1]});
}

inline Tensor as_one_matrix(const Tensor& weight) {
  return reshaped(weight, {1, weight.shape[0], weight.shape[1]});
}

}  // namespace mxfour::model
