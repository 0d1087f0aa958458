#include "convert/identity.h"

#include "convert/adapter_settings.h"
#include "convert/retype.h"
#include "core/fail.h"
#include "format/bf16.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

constexpr int64_t kSampledRows = 8;

/// FNV-1a, over values.
class Hash {
 public:
  void add(const View& view) {
    if (!can_decode(view.type) || view.bytes() == 0) return;
    const int64_t rows = io::elements_of(view.shape) / view.columns();
    const int64_t count = std::min(rows, kSampledRows);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = count == 1 ? 0 : i * (rows - 1) / (count - 1);
      const Buffer<float> values = decode(view, {row, 1, 0, view.columns()});
      for (int64_t k = 0; k < view.columns(); ++k)
        state_ = (state_ ^ to_bf16(values[k] + 0.0F).bits) * 0x100000001B3;  // -0 becomes 0
    }
  }

  [[nodiscard]] std::string text() const { return std::to_string(state_); }

 private:
  uint64_t state_ = 0xCBF29CE484222325;
};

}  // namespace

std::string identity_of(const Model& model) {
  Hash hash;
  for (const Tensor& tensor : model.tensors) {
    const bool packs =
        tensor.spec.role == Role::kExperts && tensor.view.columns() % io::kMxfp4.block == 0;
    hash.add(packs ? as_packed(tensor.view) : tensor.view);
  }
  return hash.text();
}

std::string identity_of(const io::Path& folder) {
  if (is_known_model(folder)) {
    try {
      return identity_of(read_model(folder, true, {}));
    } catch (const Error&) {  // transformers reads a few things that the converter does not
      return "";
    }
  }
  const bool is_tied =
      io::member(io::read_json(folder / "config.json"), "tie_word_embeddings") == true;
  Hash hash;
  for (const auto& [name, tensor] : io::read_safetensors(folder)) {
    if (!is_tied || name != "lm_head.weight") hash.add(stored_view(tensor));
  }
  return hash.text();
}

std::string base_identity(const io::Path& adapter) {
  if (!exists(adapter / kAdapterWeights)) return "";
  const io::Json own = io::member(io::read_metadata(adapter / kAdapterWeights), "mxfour.base");
  return own.is_string() ? own.get<std::string>() : "";
}

void check_base(const io::Path& adapter, const std::string& identity) {
  const std::string own = base_identity(adapter);
  if (identity.empty() || own.empty() || own == identity) return;
  fail(adapter.native(), "was trained on ", io::brief(AdapterSettings(adapter).base()),
       ", whose weights differ from this model's; --any-base (any_base=True) applies it anyway");
}

}  // namespace mxfour::convert
