#include <iomanip>

#include "convert/config.h"
#include "convert/targets.h"
#include "convert/tokenizer.h"
#include "core/fail.h"
#include "format/mxfp4.h"
#include "io/safetensors.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

constexpr int64_t kUsualShardBytes = 5'000'000'000;

/// A packed tensor becomes two.
Placement place(const Named& named) {
  const auto& [name, view] = named;
  if (view.type != io::kMxfp4) return {view, {name, view.type, view.shape, {}, 0}};
  io::Shape scales = view.shape;
  scales.at(scales.size() - 1) /= mxfp4::kBlock;
  io::Shape codes = scales;
  codes.push_back(mxfp4::kBlockBytes);
  return {view,
          {name + "_blocks", io::kU8, codes, {}, 0},
          io::Stored{name + "_scales", io::kU8, scales, {}, 0}};
}

std::string shard_name(size_t index, size_t count) {
  std::ostringstream name;
  name << std::setfill('0') << "model";
  if (count > 1) name << '-' << std::setw(5) << index + 1 << "-of-" << std::setw(5) << count;
  return name.str() + ".safetensors";
}

void add_weights(std::vector<Named> named, const io::Path& folder, ShardLimits limits, Plan& plan) {
  if (limits.bytes == 0 && limits.tensors == 0) limits.bytes = kUsualShardBytes;
  const std::vector<std::vector<Named>> shards = split(std::move(named), limits);
  io::Json places = io::Json::object();
  int64_t total = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string name = shard_name(index, shards.size());
    Output output{folder / name, ""};
    std::vector<io::Stored*> tensors;
    for (const Named& tensor : shards[index]) output.placements.push_back(place(tensor));
    for (Placement& placement : output.placements) {
      tensors.push_back(&placement.tensor);
      if (placement.scales) tensors.push_back(&*placement.scales);
    }
    for (const io::Stored* tensor : tensors) {
      places[tensor->name] = name;
      output.bytes += tensor->bytes();
    }
    total += output.bytes;
    output.header = io::lay_out_safetensors(tensors);
    output.bytes += std::ssize(output.header);
    plan.files.push_back(std::move(output));
  }
  if (shards.size() == 1) return;
  const io::Json index{{"metadata", {{"total_size", total}}}, {"weight_map", places}};
  plan.files.push_back({folder / "model.safetensors.index.json", io::pretty(index)});
}

Texts copy_texts(const Model& model, const Options& options) {
  Texts texts;
  const auto copy = [&](const io::Path& from, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (exists(from / name)) texts[name] = io::read_text(from / name);
    }
  };
  const io::Path tokenizer = tokenizer_folder(model, options);
  copy(tokenizer, {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                   "chat_template.jinja", "chat_template.json", "generation_config.json"});
  copy(model.source, {"generation_config.json", "README.md", "LICENSE", "USAGE_POLICY"});
  return texts;
}

}  // namespace

Plan plan_folder(const Model& model, const io::Path& folder, const Options& options,
                 const Reporter& reporter) {
  if (model.family->publish == nullptr)
    fail(model.source.native(), model.family->model_type, " converts to a GGUF only");
  if (options.vocabulary_only || options.keys_apart || !options.model_name.empty() ||
      !options.metadata.empty()) {
    fail(folder.native(),
         "would be a folder, and --vocab-only, --no-tensor-first-split, --model-name and "
         "--metadata are for a GGUF; end its name with .gguf");
  }
  if (exists(folder) && !(is_directory(folder) && is_empty(folder)))
    fail(folder.native(), "exists, and is not an empty folder; name a new one");

  Config config = *model.config;
  Plan plan;
  add_weights(model.family->publish(model.tensors, config), folder, options.limits, plan);
  Texts texts = model.keys && options.tokenizer.empty() ? tokenizer_files(*model.keys, config)
                                                        : copy_texts(model, options);
  if (!options.chat_template.empty())
    texts["chat_template.jinja"] = io::read_text(options.chat_template);
  if (!texts.contains("tokenizer.json"))
    reporter.warn(model.source.native() + " has no tokenizer.json; --tokenizer DIR adds one");
  for (auto& [name, text] : texts) plan.files.push_back({folder / name, std::move(text)});
  // Last, since nothing takes a folder for a model without it.
  plan.files.push_back({folder / "config.json", io::pretty(config.json)});
  return plan;
}

}  // namespace mxfour::convert
