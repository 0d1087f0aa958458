// Reads a model through the converter's reader and names, one tensor or one expert at a time.
#include "convert/arrange.h"
#include "convert/model.h"
#include "convert/retype.h"
#include "format/ggml.h"
#include "model/families.h"
#include "mxfour/loading.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

using convert::View;

class Loader {
 public:
  Loader(const convert::Model& source, Device device, const Threads& threads)
      : source_(&source),
        device_(device),
        threads_(&threads),
        runtime_(Arguments("load", device).backend().runtime) {
    for (const convert::Tensor& tensor : source.tensors)
      views_.emplace(tensor.spec.name, tensor.view);
  }

  ModelWeights weights() {
    ModelWeights all{values({"token_embd.weight"}),
                     {},
                     values({"output_norm.weight"}),
                     values({"output.weight"}),
                     memory_};
    for (int i = 0; i < source_->config->layers(); ++i)
      all.layers.push_back(layer("blk." + std::to_string(i) + "."));
    return all;
  }

 private:
  LayerWeights layer(const std::string& prefix) {
    const auto linear = [&](std::initializer_list<const char*> names) {
      std::vector<std::string> weights;
      std::vector<std::string> biases;
      for (const char* name : names) {
        weights.push_back(prefix + name + ".weight");
        biases.push_back(prefix + name + ".bias");
      }
      return Linear{values(weights), values(biases)};
    };
    const auto view = [&](const char* name) { return views_.at(prefix + name); };
    const auto gate_and_up = [&](const std::string& part, convert::Axis axis) {
      return interleaved(views_.at(prefix + "ffn_gate_exps" + part),
                         views_.at(prefix + "ffn_up_exps" + part), axis);
    };
    const io::Json& limit = (*source_->config)["swiglu_limit"];
    return {.attention_gain = values({prefix + "attn_norm.weight"}),
            .qkv = linear({"attn_q", "attn_k", "attn_v"}),
            .sinks = values({prefix + "attn_sinks.weight"}),
            .out = linear({"attn_output"}),
            .experts_gain = values({prefix + "post_attention_norm.weight"}),
            .router = linear({"ffn_gate_inp"}),
            .experts = Experts{packed(gate_and_up(".weight", convert::Axis::kRows), true),
                               packed(view("ffn_down_exps.weight"), false),
                               joined({gate_and_up(".bias", convert::Axis::kColumns)}, io::kF32),
                               joined({view("ffn_down_exps.bias")}, io::kF32),
                               Recipe::kGptOss,
                               limit.is_null() ? 7 : source_->config->positive("swiglu_limit"),
                               {},
                               {}}};
  }

  Tensor values(const std::vector<std::string>& names) {
    std::vector<View> parts;
    parts.reserve(names.size());
    for (const std::string& name : names) parts.push_back(views_.at(name));
    return joined(parts, io::kBf16);
  }

  /// Vectors or matrices, one after another.
  Tensor joined(const std::vector<View>& parts, const io::Type& type) {
    constexpr int64_t kRows = 4096;  // at a time
    int64_t length = 0;
    for (const View& part : parts) length += part.shape[0];
    const DType dtype = type == io::kF32 ? DType::kFloat32 : DType::kBFloat16;
    const Tensor tensor = parts[0].shape.size() == 1
                              ? allocate(dtype, {length})
                              : allocate(dtype, {length, parts[0].columns()});
    char* to = tensor.as<char>();
    for (const View& part : parts) {
      const View typed = converted(part, type);
      for (int64_t row = 0; row < part.matrix_rows(); row += kRows) {
        const convert::Window window{row, std::min(kRows, part.matrix_rows() - row), 0,
                                     part.columns()};
        upload(to, typed.fetch(window).get(), type.bytes_of(window.size()));
        to += type.bytes_of(window.size());
      }
    }
    return tensor;
  }

  Weights packed(const View& view, bool gated) {
    if (view.type != io::kMxfp4) fail(view.label, "is not MXFP4; mxfour convert packs it");
    const MatrixShape shape{view.matrix_rows(), view.columns(), gated};
    const Layout layout = device_.is_cuda() ? Layout::kTiles : Layout::kRows;
    const int64_t bytes = prepared_bytes(shape, layout);
    const int64_t blocks = shape.columns / mxfp4::kBlock;
    const Tensor data = allocate(DType::kUInt8, {view.shape[0], bytes});
    std::vector<uint8_t> codes(shape.rows * shape.columns / 2);
    std::vector<uint8_t> scales(shape.rows * blocks);
    std::vector<uint8_t> prepared(bytes);
    for (int64_t expert = 0; expert < view.shape[0]; ++expert) {
      const auto stored = view.fetch({expert * shape.rows, shape.rows, 0, shape.columns});
      for (int64_t i = 0; i < std::ssize(scales); ++i)
        scales[i] =
            ggml::unpack_mxfp4(&stored[i * io::kMxfp4.bytes], &codes[i * mxfp4::kBlockBytes]);
      prepare(view.label,
              Tensor::dense(codes.data(), DType::kUInt8, {shape.rows, shape.columns / 2}),
              Tensor::dense(scales.data(), DType::kUInt8, {shape.rows, blocks}), gated, layout,
              Tensor::dense(prepared.data(), DType::kUInt8, {bytes}), *threads_);
      upload(data.as<char>() + expert * bytes, prepared.data(), bytes);
    }
    return {data, shape};
  }

  Tensor allocate(DType type, std::initializer_list<int64_t> shape) {
    Tensor tensor = Tensor::dense(nullptr, type, shape, device_);
    tensor.data =
        memory_->emplace_back(runtime_->allocate(tensor.size() * element_bytes(type), device_))
            .get();
    return tensor;
  }

  void upload(void* to, const void* from, int64_t bytes) const {
    runtime_->copy(to, from, bytes, device_, {});
    runtime_->mark(device_, {})();
  }

  using Memory = std::vector<std::shared_ptr<void>>;

  const convert::Model* source_;
  Device device_;
  const Threads* threads_;
  const Runtime* runtime_;
  std::map<std::string, View> views_;
  std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
};

}  // namespace

std::shared_ptr<const Model> load_model(const std::filesystem::path& source, Device device,
                                        const Threads& threads) {
  const convert::Model stored = convert::read_model(source, true, {});
  if (stored.family != &convert::kGptOss)
    fail(source.native(), "is a ", stored.family->model_type,
         ", and load_model reads only gpt-oss");
  Architecture architecture = model::describe(*stored.config);
  return std::make_shared<const Model>(std::move(architecture),
                                       Loader(stored, device, threads).weights());
}

}  // namespace mxfour
