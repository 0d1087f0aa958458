#include <algorithm>

#include "convert/about.h"
#include "convert/arrange.h"
#include "convert/config.h"
#include "convert/deepseek_chat.h"
#include "convert/retype.h"
#include "convert/targets.h"
#include "convert/tokenizer.h"
#include "core/fail.h"
#include "format/bits.h"

namespace mxfour::convert {
namespace {

namespace gguf = io::gguf;
using gguf::Value;

uint32_t file_type_of(const io::Type& dense, bool is_packed) {
  if (dense == io::kQ8) return 7;
  if (is_packed) return 38;
  if (dense == io::kBf16) return 32;
  return dense == io::kF16 ? 1 : 0;
}

gguf::Keys keys_of_folder(const Model& model) {
  const std::string architecture(model.family->architecture);
  gguf::Keys keys{{"general.architecture", Value::text(architecture)},
                  {"general.type", Value::text("model")},
                  {"general.name", Value::text(name_of(model.source))},
                  {"general.quantization_version", Value::u32(2)}};
  add_folder_keys(model.source, keys);
  for (auto& [name, value] : model.family->keys(*model.config))
    keys.emplace_back(std::string(architecture).append(".").append(name), std::move(value));
  return keys;
}

bool has_token(const gguf::Keys& keys, std::string_view text) {
  bool is_there = false;
  gguf::find(keys, "tokenizer.ggml.tokens")->for_each_item([&](const Value& token) {
    is_there |= token.string() == text;
  });
  return is_there;
}

Output lay_out(const io::Path& path, const gguf::Keys& keys, std::vector<Named> named) {
  std::vector<io::Stored> tensors;
  tensors.reserve(named.size());
  for (const auto& [name, view] : named) tensors.push_back({name, view.type, view.shape, {}, 0});
  Output output{path, gguf::lay_out(keys, tensors)};
  for (size_t i = 0; i < named.size(); ++i) {
    output.placements.push_back({std::move(named[i].view), tensors[i]});
    output.bytes += round_up(tensors[i].bytes(), gguf::kAlignment);
  }
  return output;
}

Plan plan_shards(const io::Path& whole, gguf::Keys keys, std::vector<Named> tensors,
                 const Options& options) {
  if (!options.metadata.empty()) add_metadata(options.metadata, keys);
  if (!options.model_name.empty()) gguf::set(keys, "general.name", Value::text(options.model_name));
  const auto total = static_cast<int>(tensors.size());
  std::vector<std::vector<Named>> shards = split(std::move(tensors), options.limits);
  if (options.keys_apart && total > 0) shards.emplace(shards.begin());

  Plan plan;
  const auto count = static_cast<int>(shards.size());
  for (int index = 0; index < count; ++index, keys.clear()) {  // the first shard has the keys
    if (count > 1) {
      keys.emplace_back("split.no", Value::u16(index));
      keys.emplace_back("split.count", Value::u16(count));
      keys.emplace_back("split.tensors.count", Value::i32(total));
    }
    plan.files.push_back(lay_out(count > 1 ? gguf::shard_path(whole, index, count) : whole, keys,
                                 std::move(shards[index])));
  }
  return plan;
}

}  // namespace

Plan plan_gguf(const Model& model, const io::Path& path, const io::Type& dense,
               const Options& options, const Reporter& reporter) {
  if (model.keys && !options.tokenizer.empty())
    fail("--tokenizer", "a GGUF has its own; this is for folders that have none");
  gguf::Keys keys = model.keys ? *model.keys : keys_of_folder(model);
  std::erase_if(keys, [](const auto& key) {
    return key.first.starts_with("split.") || key.first == "general.alignment";
  });
  update_tokenizer(TokenizerFolder(model, options), *model.config, reporter, keys);
  if (gguf::find(keys, kChatTemplateKey) == nullptr && model.family == &kDeepSeekV4 &&
      has_token(keys, kDeepSeekUser))
    gguf::set(keys, kChatTemplateKey, Value::text(deepseek_chat_template(model.source)));
  if (gguf::find(keys, kChatTemplateKey) == nullptr)
    reporter.warn(model.source.native() + " has no chat template; --chat-template FILE adds one");

  if (!model.drafter.empty()) {
    reporter.warn("the drafter's " + std::to_string(model.drafter.size()) +
                  " tensors (mtp.*) are left out: only a folder has a place for them");
  }

  std::vector<Named> tensors = gguf_tensors(model);
  const bool is_packed =
      std::ranges::any_of(tensors, [](const Named& each) { return each.view.type == io::kMxfp4; });
  if (dense.block == 1 || dense == io::kQ8)  // any other is the source's own, and so is its key
    gguf::set(keys, "general.file_type", Value::u32(file_type_of(dense, is_packed)));
  return plan_shards(path, std::move(keys), std::move(tensors), options);
}

Plan plan_gguf(const Adapter& adapter, const Model& base, const io::Path& path,
               const io::Type& type, const Options& options) {
  if (options.limits.bytes > 0 || options.limits.tensors > 0 || options.keys_apart)
    fail("convert", "llama.cpp reads an adapter from one file, so it cannot be split");
  std::vector<Named> tensors;
  const auto add = [&](const std::string& name, const View& view) {
    tensors.push_back({name, converted(view, view.columns() % type.block == 0 ? type : io::kF16)});
  };
  const Family& family = *base.family;
  if (family.is_llamas_kin && (*base.config)["tie_word_embeddings"] == true &&
      adapter.changes_tables()) {
    fail(adapter.folder.native(),
         "adapts an embedding or a head, and llama.cpp takes this model's for one; merge it");
  }
  for (const Spec& spec : family.describe(*base.config)) {
    const std::string& name = spec.name;
    if (!adapter.loras.contains(name)) continue;
    const Lora& lora = adapter.loras.at(name);
    // llama.cpp looks a token up in the first factor, and multiplies by the second.
    const bool is_table = name == "token_embd.weight";
    add(name + ".lora_a", is_table ? lora.b : lora.a);
    add(name + ".lora_b", is_table ? transposed(lora.a) : in_gguf_order(spec, lora.b));
  }
  return plan_shards(path,
                     {{"general.architecture", Value::text(family.architecture)},
                      {"general.type", Value::text("adapter")},
                      {"general.name", Value::text(name_of(adapter.folder))},
                      {"general.quantization_version", Value::u32(2)},
                      {"adapter.type", Value::text("lora")},
                      {"adapter.lora.alpha", Value::f32(adapter.alpha)}},
                     std::move(tensors), options);
}

}  // namespace mxfour::convert
