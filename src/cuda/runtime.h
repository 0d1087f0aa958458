// The few calls into the CUDA runtime that the host code makes.
#pragma once

#include <string>
#include <vector>

#include "cuda/plan/plan.h"
#include "mxfour/context.h"

namespace mxfour::cuda {

std::vector<std::string> kernels_of(Device device);

void clear(std::span<float> values, Device device, const Context& context);

/// Where one op's kernels are enqueued. Makes the device current while it lives.
class Stream {
 public:
  Stream(Device device, const Context& context);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  struct Grid {
    int64_t x;
    int y = 1;
    int threads;
    int shared_bytes = 0;
  };

  /// Every kernel takes one struct, and must call ptx::follow_previous_kernel() in every block.
  template <class Parameters>
  void launch(void (*kernel)(Parameters), const Grid& grid, Parameters parameters) const {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &parameters);
  }

  [[nodiscard]] const Card& card() const { return card_; }

 private:
  void launch_untyped(const void* kernel, const Grid& grid, void* parameters) const;

  void* stream_;
  Card card_;
  int device_;
  int previous_device_ = 0;
};

}  // namespace mxfour::cuda
