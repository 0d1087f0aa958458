#include <iomanip>

#include "convert/config.h"
#include "convert/targets.h"
#include "convert/tokenizer.h"
#include "core/fail.h"
#include "format/mxfp4.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

constexpr int64_t kUsualShardBytes = 5'000'000'000;

/// A packed tensor becomes two.
Placement place(const Named& named, const Family& family) {
  const auto& [name, view] = named;
  if (view.type != io::kMxfp4) return {view, {name, view.type, view.shape, {}, 0}};
  io::Shape scales = view.shape;
  scales.at(scales.size() - 1) /= mxfp4::kBlock;
  if (&family == &kDeepSeekV4) {
    return {view,
            {name, io::kI8, {view.matrix_rows(), view.columns() / 2}, {}, 0},
            io::Stored{name.substr(0, name.rfind('.')) + ".scale", io::kE8m0, scales, {}, 0}};
  }
  if (family.is_llamas_kin) {
    return {view,
            {name + "_packed", io::kU8, {view.matrix_rows(), view.columns() / 2}, {}, 0},
            io::Stored{name + "_scale", io::kU8, scales, {}, 0}};
  }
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

void add_weights(std::vector<Named> named, const Family& family, const io::Path& folder,
                 ShardLimits limits, Plan& plan) {
  if (limits.bytes == 0 && limits.tensors == 0) limits.bytes = kUsualShardBytes;
  const std::vector<std::vector<Named>> shards = split(std::move(named), limits);
  io::Json places = io::Json::object();
  int64_t total = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string name = shard_name(index, shards.size());
    Output output{folder / name, ""};
    for (const Named& tensor : shards[index]) output.placements.push_back(place(tensor, family));
    for (const Placement& placement : output.placements) {
      places[placement.tensor.name] = name;
      if (placement.scales) places[placement.scales->name] = name;
    }
    lay_out_safetensors(output);
    total += output.bytes - std::ssize(output.header);
    plan.files.push_back(std::move(output));
  }
  if (shards.size() == 1) return;
  const io::Json index{{"metadata", {{"total_size", total}}}, {"weight_map", places}};
  plan.files.push_back({folder / "model.safetensors.index.json", io::pretty(index)});
}

/// generation_config.json, with one more token that ends a reply.
std::string with_end(const std::string& settings, const io::Path& tokenizer,
                     const std::string& end) {
  const io::Json whole = io::read_json(
      tokenizer, [](auto keys, const io::Json&) { return keys.size() == 3 && keys[0] == "model"; });
  io::Json own = io::parse_json("generation_config.json", settings);
  io::Json ids = io::Json::array();
  for (const io::Json& id : io::member(own, "eos_token_id")) ids.push_back(id);
  for (const io::Json& token : io::member(whole, "added_tokens")) {
    const io::Json& id = io::member(token, "id");
    if (io::member(token, "content") == end && std::find(ids.begin(), ids.end(), id) == ids.end())
      ids.push_back(id);
  }
  own["eos_token_id"] = ids;
  return io::pretty(own);
}

Texts copy_texts(const Model& model, const TokenizerFolder& tokenizer) {
  Texts texts;
  const auto copy = [&](const auto& from, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (exists(from / name)) texts[name] = io::read_text(from / name);
    }
  };
  copy(tokenizer, {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                   "generation_config.json"});
  copy(model.source, {"generation_config.json", "README.md", "LICENSE", "LICENSE.md", "LICENSE.txt",
                      "USAGE_POLICY"});
  for (auto& [name, text] : tokenizer.templates()) texts[template_file(name)] = std::move(text);
  if (!model.adapter.empty() && exists(model.adapter / "tokenizer_config.json"))
    texts["tokenizer_config.json"] = io::pretty(tokenizer.settings());
  if (const std::optional<std::string> end = tokenizer.adapters_end()) {
    std::string& settings = texts.emplace("generation_config.json", "{}").first->second;
    settings = with_end(settings, tokenizer / "tokenizer.json", *end);
  }
  return texts;
}

Texts texts_of(const Model& model, const Options& options, Config& config,
               const Reporter& reporter) {
  const TokenizerFolder tokenizer(model, options);
  if (!model.keys || !options.tokenizer.empty()) return copy_texts(model, tokenizer);
  io::gguf::Keys keys = *model.keys;
  update_tokenizer(tokenizer, config, reporter, keys);
  return tokenizer_files(keys, config);
}

}  // namespace

Plan plan_folder(const Model& model, const io::Path& folder, const Options& options,
                 const Reporter& reporter) {
  if (options.keys_apart || !options.model_name.empty() || !options.metadata.empty()) {
    fail(folder.native(),
         "would be a folder, and --no-tensor-first-split, --model-name and --metadata are for a "
         "GGUF; end its name with .gguf");
  }
  Config config = *model.config;
  Plan plan{{}, true};
  if (!options.vocabulary_only) {
    std::vector<Named> named = model.family->publish(model.tensors, config);
    named.insert(named.end(), model.drafter.begin(), model.drafter.end());
    add_weights(std::move(named), *model.family, folder, options.limits, plan);
  }
  Texts texts = texts_of(model, options, config, reporter);
  if (!texts.contains("tokenizer.json"))
    reporter.warn(model.source.native() + " has no tokenizer.json; --tokenizer DIR adds one");
  for (auto& [name, text] : texts) plan.files.push_back({folder / name, std::move(text)});
  // Last, since nothing takes a folder for a model without it.
  plan.files.push_back({folder / "config.json", io::pretty(config.json)});
  return plan;
}

}  // namespace mxfour::convert
