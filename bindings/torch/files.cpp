// The converter's readers of checkpoints and adapters as torch.ops.mxfour_native.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "convert/adapter.h"
#include "convert/adapter_settings.h"
#include "convert/deepseek_chat.h"
#include "convert/identity.h"
#include "core/parallel.h"
#include "format/bits.h"
#include "io/json.h"
#include "mxfour/checkpoint.h"
#include "objects.h"

namespace mxfour::binding {
namespace {

int64_t open_op(const std::string& path) { return keep(std::make_shared<const Checkpoint>(path)); }

/// JSON: each tensor's file, type and shape.
std::string list_op(int64_t number) {
  const auto checkpoint = find<const Checkpoint>(number);
  io::Json entries = io::Json::object();
  for (const std::string& name : checkpoint->names()) {
    const Checkpoint::Entry entry = checkpoint->entry(name);
    entries[name] = {entry.file.filename().string(), entry.type, entry.shape};
  }
  return entries.dump();
}

void read_op(int64_t number, const std::string& name, int64_t offset, In out) {
  const Tensor to = view("out", out);
  if (to.device.is_cuda() || to.dtype != DType::kUInt8 || !to.is_contiguous())
    fail("read", "out must be contiguous bytes on the host");
  const auto checkpoint = find<const Checkpoint>(number);
  const std::span<std::byte> all(to.as<std::byte>(), to.size());

  // One thread would be bound by the faults of the new pages.
  constexpr int64_t kPiece = 4 << 20;
  std::vector<std::exception_ptr> errors(std::max<int64_t>(1, ceil_div(to.size(), kPiece)));
  parallel_for(torch_threads(), std::ssize(errors), [&](int64_t piece) {
    const int64_t first = piece * kPiece;
    try {
      checkpoint->read(name, offset + first,
                       all.subspan(first, std::min(kPiece, to.size() - first)));
    } catch (...) {
      errors[piece] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

TorchTensor tensor_of(const convert::View& values, In like) {
  TorchTensor tensor =
      torch::stable::new_empty(like, values.shape, torch::headeronly::ScalarType::Float);
  const int64_t rows = values.matrix_rows();
  for (int64_t row = 0; row * values.columns() < tensor.numel(); row += rows) {
    values.read({row, rows, 0, values.columns()}, static_cast<uint8_t*>(tensor.data_ptr()) +
                                                      io::kF32.bytes_of(row * values.columns()));
  }
  return tensor;
}

/// `sites` is JSON: for each matrix that may be adapted, transformers' name for its parameter, its
/// Part, and its shape. Returns the indices of those that are, their scales, and their A and B in
/// FP32.
std::tuple<std::vector<int64_t>, std::vector<double>, std::vector<TorchTensor>> read_adapter_op(
    const std::string& folder, const std::string& sites, bool is_transposed, bool only_experts,
    In like) {
  std::vector<convert::Spec> specs;
  for (const io::Json& site : io::Json::parse(sites)) {
    const io::Shape shape = site.at(2);
    specs.push_back({std::to_string(specs.size()), shape,
                     shape.size() == 3 ? convert::Role::kExperts : convert::Role::kDense,
                     site.at(0), "", to_enum("part", site.at(1), convert::Part::kUp)});
  }
  const convert::Adapter adapter =
      convert::read_adapter(folder, specs, is_transposed, only_experts);
  for (const auto& [name, whole] : adapter.wholes)
    fail(whole.label, "is a whole weight, not a factor");
  std::vector<int64_t> found;
  std::vector<double> scales;
  std::vector<TorchTensor> factors;
  for (const auto& [name, lora] : adapter.loras) {
    found.push_back(std::stoll(name));
    scales.push_back(lora.scale);
    factors.push_back(tensor_of(lora.a, like));
    factors.push_back(tensor_of(lora.b, like));
  }
  return {found, scales, factors};
}

bool swaps_experts_op(const std::string& folder, bool is_transposed) {
  return convert::AdapterSettings(folder).swaps_experts(is_transposed);
}

void check_options_op(const std::string& folder, const std::string& implemented) {
  convert::AdapterSettings(folder).check_options(
      io::Json::parse(implemented).get<std::vector<std::string>>());
}

std::string identity_op(const std::string& folder) {
  return convert::identity_of(io::Path(folder));
}

std::string base_identity_op(const std::string& folder) { return convert::base_identity(folder); }

std::string deepseek_template_op(const std::string& folder) {
  return convert::deepseek_chat_template(folder);
}

void check_base_op(const std::string& folder, const std::string& identity) {
  convert::check_base(folder, identity);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("open_checkpoint(str path) -> int");
  m.def("list_checkpoint(int checkpoint) -> str");
  m.def("read_checkpoint(int checkpoint, str name, int offset, Tensor(a!) out) -> ()");
  m.def("identity(str folder) -> str");
  m.def("base_identity(str adapter) -> str");
  m.def("deepseek_template(str folder) -> str");
  m.def("check_base(str adapter, str identity) -> ()");
  m.def("check_options(str adapter, str implemented) -> ()");
  m.def("swaps_experts(str folder, bool is_transposed) -> bool");
  m.def(
      "read_adapter(str folder, str sites, bool is_transposed, bool only_experts, Tensor like) -> "
      "(int[], float[], Tensor[])");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("open_checkpoint", TORCH_BOX(&open_op));
  m.impl("list_checkpoint", TORCH_BOX(&list_op));
  m.impl("read_checkpoint", TORCH_BOX(&read_op));
  m.impl("identity", TORCH_BOX(&identity_op));
  m.impl("base_identity", TORCH_BOX(&base_identity_op));
  m.impl("deepseek_template", TORCH_BOX(&deepseek_template_op));
  m.impl("check_base", TORCH_BOX(&check_base_op));
  m.impl("check_options", TORCH_BOX(&check_options_op));
  m.impl("swaps_experts", TORCH_BOX(&swaps_experts_op));
  m.impl("read_adapter", TORCH_BOX(&read_adapter_op));
}

}  // namespace mxfour::binding
