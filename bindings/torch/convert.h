// From PyTorch's stable ABI to the library's views and context.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/fail.h"
#include "mxfour/context.h"
#include "mxfour/sampling.h"
#include "mxfour/tensor.h"

namespace mxfour::binding {

using TorchTensor = torch::stable::Tensor;
using In = const TorchTensor&;
using Maybe = const std::optional<TorchTensor>&;

/// Python passes an enum as its index.
template <class Enum>
Enum to_enum(std::string_view name, int64_t index, Enum last) {
  if (index < 0 || index > static_cast<int64_t>(last)) fail(name, "there is no choice ", index);
  return static_cast<Enum>(index);
}

inline Device device_at(int64_t cuda_index) { return {static_cast<int>(cuda_index)}; }

/// A value too large stays too large, so that the library's own check refuses it.
inline int saturated(int64_t value) {
  return static_cast<int>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
}

inline std::vector<int> saturated(const std::vector<int64_t>& values) {
  std::vector<int> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), [](int64_t value) { return saturated(value); });
  return narrow;
}

inline Sampling sampling_of(double temperature, int64_t top_k, double top_p, double min_p,
                            int64_t seed) {
  return {static_cast<float>(temperature), saturated(top_k), static_cast<float>(top_p),
          static_cast<float>(min_p), static_cast<uint64_t>(seed)};
}

/// `name` is for errors.
Tensor view(std::string_view name, const TorchTensor& tensor);
std::optional<Tensor> view(std::string_view name, const std::optional<TorchTensor>& tensor);

/// The way back, for as long as the memory lasts.
TorchTensor borrowed(const Tensor& view);

/// Of a contiguous int32 tensor on the host.
std::span<const int32_t> host_words(std::string_view name, const TorchTensor& tensor);

/// A copy on the device of `like`.
TorchTensor words_like(const TorchTensor& like, std::vector<int32_t> words);

/// PyTorch's intra-op threads.
Threads torch_threads();

/// What this thread's calls run with.
Overlap& current_overlap();

/// An input's view, of a copy if the kernels cannot address the original.
class Input {
 public:
  enum Need { kAlignedRows, kContiguous };

  Input(std::string_view name, TorchTensor tensor, Need need = kAlignedRows);
  [[nodiscard]] const Tensor& operator*() const { return view_; }

 private:
  TorchTensor tensor_;
  Tensor view_;
};

/// An output's view, of a temporary if the kernels cannot address the original.
class Output {
 public:
  Output(std::string_view name, TorchTensor tensor);
  [[nodiscard]] const Tensor& operator*() const { return view_; }

  /// Copies the temporary, if there is one, to the original.
  void finish();

 private:
  TorchTensor tensor_;
  std::optional<TorchTensor> temporary_;
  Tensor view_;
};

/// One op's context on the current stream of `like`'s device.
class Call {
 public:
  /// Allocates `bytes` of workspace unless the caller brought some.
  explicit Call(const TorchTensor& like, std::string kernels = {},
                std::optional<TorchTensor> workspace = {}, int64_t bytes = 0);
  [[nodiscard]] Context& operator*() { return context_; }

 private:
  std::optional<TorchTensor> workspace_;
  Context context_;
};

}  // namespace mxfour::binding
