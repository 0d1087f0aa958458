#include "mxfour/tensor.h"

#include <algorithm>

#include "core/fail.h"

namespace mxfour {

int64_t element_bytes(DType dtype) {
  constexpr std::array<int64_t, 5> kBytes = {1, 4, 8, 2, 4};
  return kBytes.at(static_cast<size_t>(dtype));
}

Tensor Tensor::dense(void* data, DType dtype, std::initializer_list<int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) fail("Tensor", "at most ", kMaxRank, " dimensions are supported");
  Tensor tensor{
      .data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

int64_t Tensor::size() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool Tensor::is_contiguous() const {
  if (size() == 0) return true;
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return false;
    stride *= shape[axis];
  }
  return true;
}

bool Tensor::has_aligned_rows() const {
  if (size() == 0) return true;
  if (reinterpret_cast<uintptr_t>(data) % 16 != 0) return false;
  if (is_contiguous()) return true;
  return rank == 2 && strides[1] == 1 && strides[0] >= shape[1] &&
         strides[0] * element_bytes(dtype) % 16 == 0;
}

}  // namespace mxfour
