// The few calls into the CUDA runtime that the host code makes.
#pragma once

#include <string>
#include <vector>

#include "core/dense_problem.h"
#include "core/runtime.h"
#include "cuda/plan/plan.h"
#include "mxfour/context.h"

namespace mxfour::cuda {

extern const Runtime kRuntime;

std::vector<std::string> kernels_of(Device device);

void clear(std::span<float> values, Device device, const Context& context);

void copy_staged(void* to, const void* from, int64_t bytes, Device device, const Context& context);

/// A CUtensorMap of rows in groups.
struct alignas(64) TensorMap {
  struct Extent {
    int element_bytes;
    int columns;
    int rows;
    int groups;
  };

  struct Box {
    int rows;
    int bytes = 128;        // of each, or 64; they are swizzled
    bool reads_on = false;  // L2 fetches 256 at a time
  };

  static TensorMap of(const Grid3& grid, Extent extent, Box box);

  uint64_t opaque[16];
};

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
    int z = 1;
    int threads;
    int shared_bytes = 0;
    int cluster = 1;  // blocks along x
    bool may_overlap = true;
    bool is_long = false;  // though its blocks are few
  };

  /// Every kernel takes one struct, and must call ptx::follow_previous_kernel() in every block.
  template <class Parameters>
  void launch(void (*kernel)(Parameters), const Grid& grid, Parameters parameters) const {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &parameters);
  }

  [[nodiscard]] const Card& card() const { return card_; }
  [[nodiscard]] bool overlaps() const { return overlap_ != Overlap::kNone; }
  [[nodiscard]] bool runs_ahead() const { return overlap_ == Overlap::kRunAhead; }

 private:
  void launch_untyped(const void* kernel, const Grid& grid, void* parameters) const;

  void* stream_;
  Card card_;
  Overlap overlap_;
  int device_;
  int previous_device_ = 0;
};

}  // namespace mxfour::cuda
