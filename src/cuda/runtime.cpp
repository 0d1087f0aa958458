#include "cuda/runtime.h"

#include <cuda_runtime_api.h>

#include "core/fail.h"

namespace mxfour::cuda {
namespace {

constexpr int kSharedBytesWithoutAsking = 48 * 1024;

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report it again
  fail("CUDA", action, " failed: ", cudaGetErrorString(status));
}

int attribute(cudaDeviceAttr which, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device.cuda_index), "querying the device");
  return value;
}

}  // namespace

std::vector<std::string> kernels_of(Device device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major < 8) return {};
  if (major == 9) return {"sm90", "sm80"};
  return {"sm80"};
}

void clear(std::span<float> values, Device device, const Context& context) {
  const Stream current(device, context);
  check(cudaMemsetAsync(values.data(), 0, values.size_bytes(),
                        static_cast<cudaStream_t>(context.stream)),
        "clearing memory");
}

Stream::Stream(Device device, const Context& context)
    : stream_(context.stream),
      card_{.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
            .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
            .sm90 = context.kernels == "sm90"},
      device_(device.cuda_index) {
  check(cudaGetDevice(&previous_device_), "finding the current device");
  if (previous_device_ != device_) check(cudaSetDevice(device_), "selecting the device");
}

Stream::~Stream() {
  if (previous_device_ != device_) cudaSetDevice(previous_device_);
}

void Stream::launch_untyped(const void* kernel, const Grid& grid, void* parameters) const {
  // Always the card's whole allowance: the setting is shared with other threads and captured
  // graphs.
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               card_.shared_bytes),
          "reserving shared memory");
  }
  // An SM cannot change its split of L1 and shared memory while any block runs on it, so kernels
  // only overlap if all of them ask for the same.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.x, grid.y),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream_),
                                  .attrs = &overlap,
                                  .numAttrs = card_.sm90 ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, &parameters), "launching a kernel");
}

}  // namespace mxfour::cuda
