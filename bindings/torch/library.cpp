// Opens torch.ops.mxfour_native, with the ops that say how the others run. Each of those writes
// into tensors that it is given; allocation and autograd are added in Python.
#include <torch/csrc/stable/library.h>

#include <utility>
#include <vector>

#include "convert.h"

namespace mxfour::binding {
namespace {

std::vector<std::string> kernels_op(int64_t cuda_index) {
  return available_kernels(device_at(cuda_index));
}

/// Returns the setting before.
int64_t set_overlap_op(int64_t overlap) {
  return static_cast<int64_t>(
      std::exchange(current_overlap(), to_enum("overlap", overlap, Overlap::kRunAhead)));
}

}  // namespace

STABLE_TORCH_LIBRARY(mxfour_native, m) {
  m.def("kernels(int cuda_index) -> str[]");
  m.def("set_overlap(int overlap) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("kernels", TORCH_BOX(&kernels_op));
  m.impl("set_overlap", TORCH_BOX(&set_overlap_op));
}

}  // namespace mxfour::binding
