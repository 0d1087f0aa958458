#include "convert/model.h"

#include "convert/arrange.h"
#include "convert/config.h"
#include "convert/retype.h"
#include "core/fail.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;

constexpr const Family* kFamilies[] = {&kGptOss,  &kDeepSeekV4, &kQwen3Moe,
                                       &kMixtral, &kGraniteMoe, &kLlama};

Config read_config(const io::Path& folder) {
  Config config{folder / "config.json", io::read_json(folder / "config.json")};
  adopt_original_gpt_oss(config);
  return config;
}

const Family* family_of(const Config& config) {
  for (const Family* family : kFamilies) {
    if (config["model_type"] == Json(family->model_type)) return family;
  }
  return nullptr;
}

/// Refuses every other method of quantisation, and gives the size of FP8's blocks.
BlockSize check_quantization(const Config& config) {
  const Json& settings = config["quantization_config"];
  const Json& method = member(settings, "quant_method");
  const Json& format = member(settings, "format");
  const bool is_compressed =
      method == "compressed-tensors" && (format == "float-quantized" || format == kPackedFormat);
  if (!method.is_null() && method != "mxfp4" && method != "fp8" && !is_compressed) {
    fail(config.where, "the model is quantised with ", io::brief(method),
         "; only MXFP4, FP8 and unquantised models convert");
  }
  const Json* block = &member(settings, "weight_block_size");
  for (const Json& group : member(settings, "config_groups")) {
    if (block->is_null()) block = &member(member(group, "weights"), "block_structure");
  }
  if (block->is_null()) return {128, 128};
  if (!block->is_array() || block->size() != 2)
    fail(config.where, "the size of FP8's blocks must be a pair, got ", io::brief(*block));
  return {io::to_integer(config.where, "a block's height", (*block)[0], 1, kMaxSide),
          io::to_integer(config.where, "a block's width", (*block)[1], 1, kMaxSide)};
}

std::string unknown_to(const Family& family) {
  return "is unknown to " + std::string(family.model_type) + " with this config";
}

Model read_folder(const io::Path& folder, bool with_tensors, const Reporter& reporter) {
  const auto config = std::make_shared<const Config>(read_config(folder));
  const Family* family = family_of(*config);
  if (const Json& type = (*config)["model_type"];
      type.is_string() && type.get<std::string>().starts_with("deepseek_v41")) {
    fail(config->where, "the model is DeepSeek-V4.1, whose backbone is not supported");
  }
  if (family == nullptr) {
    fail(config->where, "model_type is ", io::brief((*config)["model_type"]),
         ", and only gpt_oss, deepseek_v4, qwen3_moe, mixtral, granitemoe and llama convert");
  }
  Model model{folder, family, config, std::nullopt, {}, {}};
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() != ".gguf") model.inputs.push_back(entry.path());
  }
  if (!with_tensors) return model;

  const BlockSize block = check_quantization(*config);
  Inventory inventory(folder, io::read_safetensors(folder), block);
  for (const Spec& spec : family->describe(*config)) {
    View view = family->find(*config, spec, inventory);
    model.tensors.push_back({spec, std::move(view), inventory.met_fp8()});
  }
  if (family->set_aside != nullptr) model.drafter = family->set_aside(*config, inventory, reporter);
  inventory.check_used(unknown_to(*family));
  return model;
}

Model read_gguf(const io::Path& path, bool with_tensors) {
  io::gguf::File file = io::gguf::read(path);
  const auto text = [&](std::string_view name) {
    const io::gguf::Value* value = io::gguf::find(file.keys, name);
    return value == nullptr ? "absent" : value->describe();
  };
  const Family& family =
      text("general.architecture") == kDeepSeekV4.architecture ? kDeepSeekV4 : kGptOss;
  if (text("general.architecture") != family.architecture) {
    fail(path.native(), "general.architecture is ", text("general.architecture"),
         ", and only a gpt-oss or DeepSeek-V4 GGUF can be a source");
  }
  if (text("general.type") == "adapter") fail(path.native(), "is an adapter, not a model");
  const io::gguf::Value* tokens = io::gguf::find(file.keys, "tokenizer.ggml.tokens");
  if (tokens == nullptr) fail(path.native(), "has no tokenizer.ggml.tokens");
  Config config = family.config(path, file.keys);
  config.json["vocab_size"] = tokens->size();

  Model model{path, &family, std::make_shared<const Config>(config), std::move(file.keys),
              {},   {path}};
  if (!with_tensors) return model;
  Inventory inventory(path, std::move(file.tensors));
  for (const Spec& spec : family.describe(config)) {
    const bool is_table = spec.name.ends_with("tid2eid.weight");
    model.tensors.push_back({spec, is_table
                                       ? indices(stored_view(inventory.take(spec.name, spec.shape)),
                                                 config.count("n_routed_experts"))
                                       : inventory.values(spec.name, spec.shape)});
    model.inputs.emplace_back(inventory.take(spec.name).file->name());
  }
  inventory.check_used(unknown_to(family));
  return model;
}

}  // namespace

View as_packed(const View& view) {
  return view.type == io::kMxfp4 ? view : converted(converted(view, io::kBf16), io::kMxfp4);
}

void drop_tied_head(Model& model) {
  std::vector<Tensor>& tensors = model.tensors;
  if (model.family->is_llamas_kin && !tensors.empty() &&
      tensors.back().view.label == tensors.front().view.label)
    tensors.pop_back();
}

View in_gguf_order(const Spec& spec, const View& view) {
  return spec.paired_rows == 0 ? view : halves_alternating(view, spec.paired_rows);
}

std::vector<Named> gguf_tensors(const Model& model) {
  std::vector<Named> named;
  if (model.family->derive != nullptr && !model.tensors.empty())
    named = model.family->derive(*model.config);
  for (const Tensor& tensor : model.tensors)
    named.push_back({tensor.spec.name, in_gguf_order(tensor.spec, tensor.view)});
  return named;
}

bool is_gguf(const io::Path& path) {
  if (is_directory(path)) return false;
  const io::InputFile file(path);
  return path.extension() == ".gguf" || (file.size() >= 4 && file.read(0, 4) == "GGUF");
}

bool is_known_model(const io::Path& folder) {
  return exists(folder / "config.json") && family_of(read_config(folder)) != nullptr;
}

Model read_model(const io::Path& source, bool with_tensors, const Reporter& reporter) {
  if (is_directory(source)) return read_folder(source, with_tensors, reporter);
  if (!is_gguf(source))
    fail(source.native(), "is not a GGUF or a folder; name the one that holds config.json");
  return read_gguf(source, with_tensors);
}

std::string name_of(const io::Path& source) {
  if (!is_directory(source)) return source.stem();
  io::Path folder = canonical(source);
  if (folder.filename() == "original") folder = folder.parent_path();
  const std::string cached = folder.parent_path().parent_path().filename();
  return cached.starts_with("models--") ? cached.substr(cached.rfind("--") + 2)
                                        : folder.filename().native();
}

}  // namespace mxfour::convert
