#include "convert.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <utility>

namespace mxfour::binding {
namespace {

using torch::headeronly::ScalarType;

/// In the order of DType.
constexpr ScalarType kTypes[] = {ScalarType::Byte, ScalarType::Int, ScalarType::Long,
                                 ScalarType::BFloat16, ScalarType::Float};

DType dtype_of(std::string_view name, const TorchTensor& tensor) {
  const ScalarType* found = std::ranges::find(kTypes, tensor.scalar_type());
  if (found == std::end(kTypes))
    fail(name, "no kernel takes the type ", torch::headeronly::toString(tensor.scalar_type()));
  return static_cast<DType>(found - kTypes);
}

Device device_of(std::string_view name, const TorchTensor& tensor) {
  if (tensor.is_cuda()) return {tensor.get_device_index()};
  if (!tensor.is_cpu()) fail(name, "must be on the CPU or a CUDA device");
  return {};
}

/// Looked up at run time: linking to it would stop this library loading beside a CPU-only PyTorch.
void* current_stream(Device device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto kGetter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (kGetter == nullptr || kGetter(device.cuda_index, &stream) != 0) {
    fail("mxfour", "cannot find PyTorch's current CUDA stream");
  }
  return stream;
}

TorchTensor dense_like(const TorchTensor& tensor) {
  return torch::stable::new_empty(tensor, tensor.sizes());
}

}  // namespace

Tensor view(std::string_view name, const TorchTensor& tensor) {
  Tensor view{.data = tensor.data_ptr(),
              .dtype = dtype_of(name, tensor),
              .device = device_of(name, tensor),
              .rank = static_cast<int>(tensor.dim())};
  if (view.rank > Tensor::kMaxRank) fail(name, "must have at most 4 dimensions, got ", view.rank);
  std::copy_n(tensor.sizes().begin(), view.rank, view.shape.begin());
  std::copy_n(tensor.strides().begin(), view.rank, view.strides.begin());
  return view;
}

std::optional<Tensor> view(std::string_view name, const std::optional<TorchTensor>& tensor) {
  return tensor ? std::optional(view(name, *tensor)) : std::nullopt;
}

TorchTensor borrowed(const Tensor& view) {
  using torch::headeronly::DeviceType;
  const auto rank = static_cast<size_t>(view.rank);
  return torch::stable::from_blob(
      view.data, {view.shape.data(), rank}, {view.strides.data(), rank},
      {view.device.is_cuda() ? DeviceType::CUDA : DeviceType::CPU, view.device.cuda_index},
      kTypes[static_cast<int>(view.dtype)]);
}

std::span<const int32_t> host_words(std::string_view name, const TorchTensor& tensor) {
  const Tensor words = view(name, tensor);
  if (words.device.is_cuda() || words.dtype != DType::kInt32 || !words.is_contiguous())
    fail(name, "must be contiguous int32 on the host");
  return {words.as<int32_t>(), static_cast<size_t>(words.size())};
}

TorchTensor words_like(const TorchTensor& like, std::vector<int32_t> words) {
  TorchTensor copy = torch::stable::new_empty(like, {std::ssize(words)}, ScalarType::Int);
  return torch::stable::copy_(
      copy, borrowed(Tensor::dense(words.data(), DType::kInt32, {std::ssize(words)})));
}

Threads torch_threads() {
  return {[](const std::function<void()>& work) {
    torch::stable::parallel_for(0, torch::stable::get_num_threads(), 1,
                                [&](int64_t, int64_t) { work(); });
  }};
}

Overlap& current_overlap() {
  thread_local Overlap overlap = Context{}.overlap;
  return overlap;
}

Input::Input(std::string_view name, TorchTensor tensor, Need need)
    : tensor_(std::move(tensor)), view_(view(name, tensor_)) {
  if (need == kContiguous ? view_.is_contiguous() : view_.has_aligned_rows()) return;
  TorchTensor copy = dense_like(tensor_);
  tensor_ = torch::stable::copy_(copy, tensor_);
  view_ = view(name, tensor_);
}

Output::Output(std::string_view name, TorchTensor tensor)
    : tensor_(std::move(tensor)), view_(view(name, tensor_)) {
  if (view_.has_aligned_rows()) return;
  temporary_ = dense_like(tensor_);
  view_ = view(name, *temporary_);
}

void Output::finish() {
  if (temporary_) torch::stable::copy_(tensor_, *temporary_);
}

Call::Call(const TorchTensor& like, std::string kernels, std::optional<TorchTensor> workspace,
           int64_t bytes)
    : workspace_(std::move(workspace)) {
  const Device device = device_of("weights", like);
  context_.kernels = std::move(kernels);
  context_.overlap = current_overlap();
  context_.threads = torch_threads();
  if (device.is_cuda()) context_.stream = current_stream(device);
  if (!workspace_ && bytes == 0) return;
  if (!workspace_) workspace_ = torch::stable::new_empty(like, {bytes}, ScalarType::Byte);
  const Tensor scratch = view("workspace", *workspace_);
  if (scratch.dtype != DType::kUInt8 || scratch.device != device || !scratch.is_contiguous()) {
    fail("workspace", "must be a contiguous uint8 tensor on the device of the weights");
  }
  context_.workspace = {scratch.as<std::byte>(), static_cast<size_t>(scratch.size())};
}

}  // namespace mxfour::binding
