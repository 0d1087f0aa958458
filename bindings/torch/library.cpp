// Opens torch.ops.mxfour_native, with the ops that say how the others run. Each of those writes
// into tensors that it is given; allocation and autograd are added in Python.
#include <torch/csrc/stable/library.h>

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "objects.h"

namespace mxfour::binding {
namespace {

std::vector<std::string> kernels_op(int64_t cuda_index) {
  return available_kernels(device_at(cuda_index));
}

/// Of the toolkit that built the kernels, or 0.
int64_t cuda_major_op() {
#ifdef MXFOUR_CUDA_MAJOR
  return MXFOUR_CUDA_MAJOR;
#else
  return 0;
#endif
}

/// Returns the setting before.
int64_t set_overlap_op(int64_t overlap) {
  return static_cast<int64_t>(
      std::exchange(current_overlap(), to_enum("overlap", overlap, Overlap::kRunAhead)));
}

struct Objects {
  std::mutex mutex;
  std::map<int64_t, std::any> all;
  int64_t latest = 0;
};

/// Never destroyed: by then PyTorch and the driver may be gone.
Objects& objects() {
  static auto* const kObjects = new Objects;
  return *kObjects;
}

void release_op(int64_t number) {
  std::unique_lock lock(objects().mutex);
  const auto released = objects().all.extract(number);
  lock.unlock();  // its tensors may need Python's lock
}

}  // namespace

int64_t keep_object(std::any object) {
  const std::lock_guard lock(objects().mutex);
  objects().all.emplace(++objects().latest, std::move(object));
  return objects().latest;
}

std::any find_object(int64_t number) {
  const std::lock_guard lock(objects().mutex);
  return objects().all.at(number);
}

STABLE_TORCH_LIBRARY(mxfour_native, m) {
  m.def("kernels(int cuda_index) -> str[]");
  m.def("release(int object) -> ()");
  m.def("cuda_major() -> int");
  m.def("set_overlap(int overlap) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("kernels", TORCH_BOX(&kernels_op));
  m.impl("release", TORCH_BOX(&release_op));
  m.impl("cuda_major", TORCH_BOX(&cuda_major_op));
  m.impl("set_overlap", TORCH_BOX(&set_overlap_op));
}

}  // namespace mxfour::binding
