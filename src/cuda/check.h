#pragma once

#include <cuda_runtime_api.h>

#include "core/fail.h"

namespace mxfour::cuda {

inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report it again
  fail("CUDA", action, " failed: ", cudaGetErrorString(status));
}

}  // namespace mxfour::cuda
