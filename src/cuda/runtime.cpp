#include "cuda/runtime.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <bit>

#include "cuda/check.h"

namespace mxfour::cuda {
namespace {

constexpr int kSharedBytesWithoutAsking = 48 * 1024;
constexpr int64_t kBlocksOfLongKernel = 24;  // for each SM

int attribute(cudaDeviceAttr which, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device.cuda_index), "querying the device");
  return value;
}

/// The least share of an SM's L1 that leaves a kernel all its blocks there, in percent. The driver
/// rounds it up to a size that the card has.
unsigned least_carveout(const void* kernel, const Stream::Grid& grid, const Card& card) {
  constexpr int kReservedBytes = 1024;  // for each block
  cudaFuncAttributes about{};
  int blocks = 0;
  check(cudaFuncGetAttributes(&about, kernel), "querying a kernel");
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, grid.threads,
                                                      grid.shared_bytes),
        "querying a kernel");
  const size_t bytes = blocks * (about.sharedSizeBytes + grid.shared_bytes + kReservedBytes);
  return std::min<size_t>(100, 100 * bytes / (card.shared_bytes + kReservedBytes));
}

bool driver_takes_carveouts() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "querying the driver");
  return version >= 12050;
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

TensorMap TensorMap::of(const Grid3& grid, Extent extent, Box box) {
  static const auto kEncode = [] {  // by name, so that the library loads where there is no driver
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault, nullptr),
          "finding cuTensorMapEncodeTiled");
    if (function == nullptr) fail("CUDA", "the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT32};
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sides[] = {wide(extent.columns), wide(extent.rows), wide(extent.groups)};
  const cuuint64_t strides[] = {wide(grid.row_stride), wide(grid.group_stride)};
  const cuuint32_t box_sides[] = {static_cast<cuuint32_t>(box.bytes / extent.element_bytes),
                                  static_cast<cuuint32_t>(box.rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap encoded{};
  const CUresult status = kEncode(
      &encoded, kTypes[extent.element_bytes / 2], 3, grid.data, sides, strides, box_sides, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      box.bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      box.reads_on ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA", "describing a tensor failed with error ", status);
  return std::bit_cast<TensorMap>(encoded);
}

Stream::Stream(Device device, const Context& context)
    : stream_(context.stream),
      card_{.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
            .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
            .sm90 = context.kernels == "sm90"},
      overlap_(card_.sm90 ? context.overlap : Overlap::kNone),
      device_(device.cuda_index) {
  check(cudaGetDevice(&previous_device_), "finding the current device");
  // Even if it is current: that gives a new thread the context which the driver's own calls need.
  check(cudaSetDevice(device_), "selecting the device");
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
  cudaLaunchAttribute attributes[3]{};
  unsigned count = 0;
  if (overlaps() && grid.may_overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  // But L1 also bounds the loads that an SM has on their way, which counts for more in a long one.
  const bool has_many = grid.x * grid.y * grid.z >= kBlocksOfLongKernel * card_.multiprocessors;
  if ((grid.is_long || (has_many && grid.shared_bytes <= kSharedBytesWithoutAsking)) &&
      driver_takes_carveouts()) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = least_carveout(kernel, grid, card_);
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.x, grid.y, grid.z),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream_),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, &parameters), "launching a kernel");
}

}  // namespace mxfour::cuda
