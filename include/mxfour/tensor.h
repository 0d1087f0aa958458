#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace mxfour {

enum class DType { kUInt8, kInt32, kInt64, kBFloat16, kFloat32 };

int64_t element_bytes(DType dtype);

/// The host, or a CUDA device by its index.
struct Device {
  int cuda_index = -1;

  [[nodiscard]] bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(const Device&) const = default;
};

/// A view of memory that the caller owns. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  /// A view of contiguous, row-major memory.
  static Tensor dense(void* data, DType dtype, std::initializer_list<int64_t> shape,
                      Device device = {});

  [[nodiscard]] int64_t size() const;
  [[nodiscard]] bool is_contiguous() const;

  /// Whether the ops can address this tensor in place: evenly spaced, contiguous rows that do not
  /// overlap, each starting on a 16-byte boundary.
  [[nodiscard]] bool has_aligned_rows() const;

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace mxfour
