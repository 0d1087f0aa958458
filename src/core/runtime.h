// What the engine and the loader need of a device beyond its kernels.
#pragma once

#include <functional>
#include <memory>

#include "mxfour/context.h"

namespace mxfour {

using Work = std::function<void(const Context&)>;

struct Runtime {
  std::shared_ptr<void> (*allocate)(int64_t bytes, Device);

  /// Host memory that the device can reach.
  std::shared_ptr<void> (*allocate_staging)(int64_t bytes, Device);

  /// Between the host and the device, in the stream's order.
  void (*copy)(void* to, const void* from, int64_t bytes, Device, const Context&);

  /// The same to or from staging memory. Both sides reach to a multiple of 8 bytes.
  void (*copy_staged)(void* to, const void* from, int64_t bytes, Device, const Context&);

  /// Returns a function that waits for all that the stream has been given so far.
  std::function<void()> (*mark)(Device, const Context&);

  /// Returns a function that does `work` as one launch. Null for a device without graphs.
  Work (*record)(const Work& work, Device, const Context&);
};

}  // namespace mxfour
