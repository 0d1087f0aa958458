#include "ops/arguments.h"

#include <algorithm>
#include <string>

namespace mxfour {
namespace {

std::string name_of(DType dtype) {
  constexpr std::array kNames = {"uint8", "int32", "int64", "bfloat16", "float32"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string name_of(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.cuda_index) : "cpu";
}

std::string name_of(int64_t size) { return size == kAny ? "any" : std::to_string(size); }

const std::string& name_of(const std::string& name) { return name; }

template <class Range>
std::string join(const Range& range, std::string_view separator) {
  std::string text;
  for (const auto& item : range) text.append(text.empty() ? "" : separator).append(name_of(item));
  return text;
}

const Backend* backend_of(Device device) {
#ifdef MXFOUR_WITH_CUDA
  if (device.is_cuda()) return &cuda::backend();
#endif
  return device.is_cuda() ? nullptr : &cpu::backend();
}

}  // namespace

std::vector<std::string> available_kernels(Device device) {
  const Backend* backend = backend_of(device);
  auto names = backend == nullptr ? std::vector<std::string>() : backend->kernels(device);
  std::erase_if(names, [](const std::string& name) { return name.ends_with("-int8"); });
  return names;
}

void check_shape(std::string_view where, const MatrixShape& shape) {
  const int64_t outputs = shape.gated ? shape.rows / 2 : shape.rows;
  const auto is_valid = [](int64_t side) { return side > 0 && side <= kMaxSide && side % 32 == 0; };
  if (!is_valid(outputs) || !is_valid(shape.columns) || shape.rows % 2 != 0) {
    fail(where, "a matrix's sides must be multiples of 32, from 32 to ", kMaxSide, ", got ",
         outputs, " x ", shape.columns);
  }
}

void Arguments::expect(std::string_view name, const Tensor& tensor, Types types,
                       Shape shape) const {
  if (tensor.device != device_) {
    fail(op_, name, " must be on ", name_of(device_), ", got ", name_of(tensor.device));
  }
  if (std::find(types.begin(), types.end(), tensor.dtype) == types.end()) {
    fail(op_, name, " must be ", join(types, " or "), ", got ", name_of(tensor.dtype));
  }
  const std::span<const int64_t> actual(tensor.shape.data(), tensor.rank);
  const auto fits = [](int64_t expected, int64_t size) {
    return expected == kAny || expected == size;
  };
  if (!std::equal(shape.begin(), shape.end(), actual.begin(), actual.end(), fits)) {
    fail(op_, name, " must have shape [", join(shape, ", "), "], got [", join(actual, ", "), "]");
  }
}

Matrices Arguments::prepared(std::string_view name, const Weights& weights, int64_t count) const {
  const int64_t bytes =
      prepared_bytes(weights.shape, device_.is_cuda() ? Layout::kTiles : Layout::kRows);
  const auto matrices = rows<const uint8_t>(name, weights.data, DType::kUInt8, {count, bytes});
  return {matrices.data, matrices.stride, weights.shape};
}

int Arguments::rank_of(std::string_view name, const std::optional<Lora>& lora) const {
  if (!lora) return 0;
  const int64_t rank = lora->a.shape[1];
  if (rank < 1 || rank > Lora::kMaxRank) {
    fail(op_, name, " must have a rank from 1 to ", Lora::kMaxRank, ", got ", rank);
  }
  return static_cast<int>(rank);
}

Update Arguments::update(std::string_view name, const std::optional<Lora>& lora, int64_t count,
                         int64_t rank, const MatrixShape& shape) const {
  if (!lora) return {};
  const auto factor = [&](const std::string& label, const Tensor& tensor, int64_t side,
                          bool gated) {
    auto* data = dense<float>(label, tensor, {DType::kFloat32}, {count, rank, side});
    if (!tensor.has_aligned_rows()) fail(op_, label, " must start on a 16-byte boundary");
    return Factor{data, static_cast<int>(rank), static_cast<int>(side), gated};
  };
  return {factor(std::string(name) + ".a", lora->a, shape.columns, false),
          factor(std::string(name) + ".b", lora->b, shape.rows, shape.gated)};
}

void Arguments::at_most(std::string_view what, int64_t value, int64_t limit) const {
  if (value < 0 || value > limit) fail(op_, what, " must be from 0 to ", limit, ", got ", value);
}

Context Arguments::resolve(const Context& context, int64_t workspace_bytes) const {
  if (std::ssize(context.workspace) < workspace_bytes) {
    fail(op_, "workspace must have at least ", workspace_bytes, " bytes, got ",
         context.workspace.size());
  }
  if (reinterpret_cast<uintptr_t>(context.workspace.data()) % 16 != 0) {
    fail(op_, "workspace must start on a 16-byte boundary");
  }
  const std::vector<std::string> available = backend().kernels(device_);
  if (available.empty()) fail(op_, name_of(device_), " is older than SM80, the oldest supported");
  Context resolved = context;
  if (context.kernels.empty()) {
    resolved.kernels = available.front();
  } else if (std::find(available.begin(), available.end(), context.kernels) == available.end()) {
    fail(op_, "kernels on ", name_of(device_), " must be ", join(available, " or "), ", got ",
         context.kernels);
  }
  return resolved;
}

const Backend& Arguments::backend() const {
  const Backend* backend = backend_of(device_);
  if (backend == nullptr) {
    fail(op_, "this build has no CUDA kernels; reinstall with nvcc on the PATH");
  }
  return *backend;
}

}  // namespace mxfour
