#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "mxfour/tensor.h"

namespace mxfour {

/// Threads that the caller lends to host code. `run(work)` calls `work` on each of them and
/// returns when all have finished. Left empty, the calling thread does everything.
struct Threads {
  std::function<void(const std::function<void()>& work)> run;
};

/// How far a kernel on Hopper may get while those before it still run. Results are the same.
enum class Overlap {
  kNone,
  kPrepare,  ///< It sets itself up during the one before it.
  /// It also reads its weights, and lets the next kernel start, earlier still. The caller promises
  /// that nothing which may still be running writes weights, or the cache or positions that this
  /// call or the next one reads.
  kRunAhead,
};

/// What an op runs with. The library never allocates device memory or synchronises.
struct Context {
  std::span<std::byte> workspace;  ///< Scratch on the op's device, 16-byte aligned.
  void* stream = nullptr;          ///< A cudaStream_t.
  Threads threads;
  std::string kernels;  ///< One of available_kernels(); empty picks the fastest.
  Overlap overlap = Overlap::kPrepare;
};

/// The kernel families that can run on `device`, fastest first. Empty for a CUDA device in a build
/// without CUDA, and for cards older than SM80. Where "avx2" runs, so does "avx2-int8", which is
/// not listed because it rounds the inputs of packed weights to 8 bits.
std::vector<std::string> available_kernels(Device device);

}  // namespace mxfour
