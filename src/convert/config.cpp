#include "convert/config.h"

#include <charconv>

#include "core/fail.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;
using io::gguf::Value;

constexpr auto kEpsilon = "attention.layer_norm_rms_epsilon";
constexpr auto kOriginalLength = "original_max_position_embeddings";

const Json& either(const Json& first, const Json& second) {
  return first.is_null() ? second : first;
}

}  // namespace

Json json_of(const Value* value) {
  if (value == nullptr) return nullptr;
  if (value->integer()) return value->integer().value_or(0);
  if (value->kind == io::gguf::Kind::kBool) return value->describe() == "true";
  if (!value->real()) return value->describe();
  char text[32];
  double number = 0;
  std::from_chars(text, std::to_chars(text, std::end(text), value->real().value_or(0)).ptr, number);
  return number;
}

float Config::positive(const std::string& key, const Json& value) const {
  const bool fits = value.is_number() && std::abs(value.get<double>()) < 1e38;
  const float number = fits ? value.get<float>() : 0;
  if (!(number > 0)) fail(where, key, " must be a positive number, got ", io::brief(value));
  return number;
}

const Json& Config::rope() const {
  return either((*this)["rope_parameters"], (*this)["rope_scaling"]);
}

const Json& Config::rope_type() const {
  return either(member(rope(), "rope_type"), member(rope(), "type"));
}

void Config::require(const std::string& key, const Json& value, const Json& assumed) const {
  if (value.is_null() || value == assumed) return;
  fail(where, key, " is ", io::brief(value), ", and a GGUF can only mean ", io::brief(assumed));
}

io::gguf::Keys common_keys(const Config& config, std::span<const KeyName> more) {
  io::gguf::Keys keys;
  for (const auto counts : {std::span<const KeyName>(kCommonCounts), more}) {
    for (const auto& [name, key] : counts)
      keys.emplace_back(name, Value::u32(config.count(key, INT32_MAX)));
  }
  keys.emplace_back(kEpsilon, Value::f32(config.positive("rms_norm_eps")));

  const Json& rope = config.rope();
  const auto add = [&](const std::string& name, const std::string& key, const Json& usual) {
    keys.emplace_back(name, Value::f32(config.positive(key, either(member(rope, key), usual))));
  };
  const Json& type = config.rope_type();
  if (type == "yarn") {
    keys.emplace_back("rope.scaling.type", Value::text("yarn"));
    add("rope.scaling.factor", "factor", nullptr);
    keys.emplace_back("rope.scaling.original_context_length",
                      Value::u32(io::to_integer(config.where, kOriginalLength,
                                                member(rope, kOriginalLength), 1, INT32_MAX)));
    add("rope.scaling.yarn_beta_fast", "beta_fast", 32);
    add("rope.scaling.yarn_beta_slow", "beta_slow", 1);
    for (const char* key : {"attention_factor", "mscale", "mscale_all_dim"})
      config.require(key, member(rope, key), nullptr);
    keys.emplace_back("rope.scaling.yarn_truncate",
                      Value::boolean(member(rope, "truncate") != false));
  } else if (type != "default") {
    fail(config.where, "rope_type must be yarn or default, got ", io::brief(type));
  }
  add("rope.freq_base", "rope_theta", config["rope_theta"]);
  return keys;
}

Config common_config(const std::string& where, const io::gguf::Keys& keys,
                     const std::string& architecture, std::span<const KeyName> more,
                     bool truncates) {
  Config config{where, Json::object()};
  const auto get = [&](const std::string& name) {
    return json_of(io::gguf::find(keys, architecture + "." + name));
  };
  const auto count = [&](const std::string& name) {
    return io::to_integer(where, architecture + "." + name, get(name), 1, INT32_MAX);
  };
  const auto number = [&](const std::string& name, const Json& usual = nullptr) {
    const Json value = either(get(name), usual);
    std::ignore = config.positive(architecture + "." + name, value);
    return value.get<double>();
  };
  for (const auto counts : {std::span<const KeyName>(kCommonCounts), more}) {
    for (const auto& [name, key] : counts) {
      if (config.json.contains(key) && config[key] != count(name))
        fail(where, architecture, ".", name, " contradicts another key for ", key);
      config.json[key] = count(name);
    }
  }
  config.json["rms_norm_eps"] = number(kEpsilon);
  config.json["rope_theta"] = number("rope.freq_base");
  const Json type = get("rope.scaling.type");
  if (type == "yarn") {
    config.json["rope_scaling"] = {
        {"rope_type", "yarn"},
        {"factor", number("rope.scaling.factor")},
        {kOriginalLength, count("rope.scaling.original_context_length")},
        {"beta_fast", number("rope.scaling.yarn_beta_fast", 32)},
        {"beta_slow", number("rope.scaling.yarn_beta_slow", 1)},
        {"truncate", either(get("rope.scaling.yarn_truncate"), truncates) == true}};
  } else if (type.is_null() || type == "none") {
    config.json["rope_scaling"] = {{"rope_type", "default"}};
  } else {
    fail(where, "RoPE scaling must be yarn or none, got ", io::brief(type));
  }
  return config;
}

}  // namespace mxfour::convert
