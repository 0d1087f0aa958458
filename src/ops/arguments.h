// Argument checks whose errors name the op, the tensor and what was expected.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "core/backend.h"
#include "core/fail.h"
#include "format/mxfp4.h"
#include "mxfour/lora.h"
#include "mxfour/weights.h"

namespace mxfour {

/// Limits that keep every index of a row or a column within 32 bits.
constexpr int64_t kMaxSlots = int64_t{1} << 26;
constexpr int64_t kMaxSide = int64_t{1} << 20;

/// In an expected shape: any size.
constexpr int64_t kAny = -1;

/// The checks of one call, whose tensors all live on one device.
class Arguments {
 public:
  using Types = std::initializer_list<DType>;
  using Shape = std::initializer_list<int64_t>;

  explicit Arguments(std::string_view op, Device device = {}) : op_(op), device_(device) {}

  /// Checks a contiguous tensor and returns its memory.
  template <class T = void>
  [[nodiscard]] T* dense(std::string_view name, const Tensor& tensor, Types types,
                         Shape shape) const {
    expect(name, tensor, types, shape);
    if (!tensor.is_contiguous()) fail(op_, name, " must be contiguous");
    return tensor.as<T>();
  }

  /// The same for one that kernels read 16 bytes at a time.
  template <class T>
  [[nodiscard]] T* aligned(std::string_view name, const Tensor& tensor, DType type,
                           Shape shape) const {
    if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0)
      fail(op_, name, " must start on a 16-byte boundary");
    return dense<T>(name, tensor, {type}, shape);
  }

  /// Checks a tensor that kernels address by rows.
  template <class T>
  [[nodiscard]] Rows<T> rows(std::string_view name, const Tensor& tensor, DType type,
                             Shape shape) const {
    expect(name, tensor, {type}, shape);
    if (!tensor.has_aligned_rows()) {
      fail(op_, name, " must have contiguous rows that start on 16-byte boundaries");
    }
    return {tensor.as<T>(),
            tensor.is_contiguous() ? tensor.shape[tensor.rank - 1] : tensor.strides[0]};
  }

  /// Checks a contiguous FP32 tensor, if there is one.
  [[nodiscard]] float* floats(std::string_view name, const std::optional<Tensor>& tensor,
                              Shape shape) const {
    return tensor ? dense<float>(name, *tensor, {DType::kFloat32}, shape) : nullptr;
  }

  /// Checks a matrix as checkpoints store it.
  template <class Byte>
  [[nodiscard]] mxfp4::View<Byte> packed(const Tensor& codes, const Tensor& scales) const {
    auto* data = dense<Byte>("codes", codes, {DType::kUInt8}, {kAny, kAny});
    if (codes.shape[1] % mxfp4::kBlockBytes != 0) {
      fail(op_, "a row of codes must be a multiple of 16 bytes (32 values), got ", codes.shape[1]);
    }
    const int64_t blocks = codes.shape[1] / mxfp4::kBlockBytes;
    return {data, dense<Byte>("scales", scales, {DType::kUInt8}, {codes.shape[0], blocks}),
            codes.shape[0], blocks};
  }

  [[nodiscard]] Matrices prepared(std::string_view name, const Weights& weights,
                                  int64_t count) const;

  /// Checks an adapter of `count` matrices, if there is one.
  [[nodiscard]] Update update(std::string_view name, const std::optional<Lora>& lora, int64_t count,
                              int64_t rank, const MatrixShape& shape) const;

  /// An adapter's rank, or 0 for none.
  [[nodiscard]] int rank_of(std::string_view name, const std::optional<Lora>& lora) const;

  void at_most(std::string_view what, int64_t value, int64_t limit) const;

  /// Checks the workspace and settles which kernels run.
  [[nodiscard]] Context resolve(const Context& context, int64_t workspace_bytes) const;

  /// Runs a kernel that needs no workspace, unless there is no work.
  template <class Problem>
  void run(Launcher<Problem> kernel, const Problem& problem, int64_t work,
           const Context& context) const {
    const Context resolved = resolve(context, 0);
    if (work > 0) kernel(problem, device_, resolved);
  }

  [[nodiscard]] const Backend& backend() const;
  [[nodiscard]] Device device() const { return device_; }

  /// Checks a tensor's device, type and shape.
  void expect(std::string_view name, const Tensor& tensor, Types types, Shape shape) const;

 private:
  std::string_view op_;
  Device device_;
};

/// Throws unless the sides are positive multiples of 32 within kMaxSide.
void check_shape(std::string_view where, const MatrixShape& shape);

}  // namespace mxfour
