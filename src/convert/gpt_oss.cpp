// gpt-oss: its settings as keys, and its tensors in each layout that they come in.
#include <algorithm>

#include "convert/arrange.h"
#include "convert/config.h"
#include "convert/family.h"
#include "convert/retype.h"
#include "core/fail.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::Shape;

constexpr KeyName kCounts[] = {{"expert_used_count", "num_experts_per_tok"},
                               {"attention.key_length", "head_dim"},
                               {"attention.value_length", "head_dim"},
                               {"attention.sliding_window", "sliding_window"},
                               {"feed_forward_length", "intermediate_size"},
                               {"expert_feed_forward_length", "intermediate_size"},
                               {"expert_count", "num_local_experts"}};

std::string replaced(std::string text, std::string_view old, const std::string& fresh) {
  const size_t at = text.rfind(old);
  return at == std::string::npos ? text : text.replace(at, old.size(), fresh);
}

Json alternating_layers(const Config& config) {
  Json types = Json::array();
  for (int layer = 0; layer < config.layers(); ++layer)
    types.push_back(layer % 2 == 0 ? "sliding_attention" : "full_attention");
  return types;
}

/// What the published model has, and neither a GGUF nor OpenAI's own config says.
void add_usual(Config& config) {
  const Json usual{
      {"model_type", "gpt_oss"},     {"architectures", Json::array({"GptOssForCausalLM"})},
      {"attention_bias", true},      {"layer_types", alternating_layers(config)},
      {"rms_norm_eps", 1e-5},        {"swiglu_limit", 7.0},
      {"tie_word_embeddings", false}};
  for (const auto& entry : usual.items()) config.json.emplace(entry.key(), entry.value());
}

void describe_layer(const Config& config, int layer, std::vector<Spec>& specs) {
  const std::string number = std::to_string(layer) + ".";
  const auto add = [&](const std::string& name, const Shape& shape, Role role,
                       const std::string& parameter, const std::string& original,
                       Part part = Part::kWhole) {
    specs.push_back({"blk." + number + name, shape, role, "model.layers." + number + parameter,
                     "block." + number + original, part});
  };
  const auto linear = [&](const std::string& name, const Shape& shape, Role role,
                          const std::string& module, const std::string& original) {
    add(name + ".weight", shape, role, module + ".weight", original + ".weight");
    add(name + ".bias", {shape[0]}, Role::kExact, module + ".bias", original + ".bias");
  };
  const auto experts = [&](const std::string& name, const Shape& shape, Part part) {
    const std::string parameter =
        part == Part::kWhole ? "mlp.experts.down_proj" : "mlp.experts.gate_up_proj";
    const std::string original = part == Part::kWhole ? "mlp.mlp2" : "mlp.mlp1";
    add(name + ".weight", shape, Role::kExperts, parameter, original + "_weight", part);
    add(name + ".bias", {shape[0], shape[1]}, Role::kExact, parameter + "_bias", original + "_bias",
        part);
  };
  const int64_t hidden = config.count("hidden_size");
  const int64_t intermediate = config.count("intermediate_size");
  const int64_t count = config.count("num_local_experts");
  const int64_t heads = config.count("num_attention_heads");
  const int64_t queries = heads * config.count("head_dim");
  const int64_t values = config.count("num_key_value_heads") * config.count("head_dim");

  add("attn_norm.weight", {hidden}, Role::kExact, "input_layernorm.weight", "attn.norm.scale");
  linear("attn_q", {queries, hidden}, Role::kDense, "self_attn.q_proj", "attn.qkv");
  linear("attn_k", {values, hidden}, Role::kDense, "self_attn.k_proj", "attn.qkv");
  linear("attn_v", {values, hidden}, Role::kDense, "self_attn.v_proj", "attn.qkv");
  linear("attn_output", {hidden, queries}, Role::kDense, "self_attn.o_proj", "attn.out");
  add("attn_sinks.weight", {heads}, Role::kExact, "self_attn.sinks", "attn.sinks");
  add("post_attention_norm.weight", {hidden}, Role::kExact, "post_attention_layernorm.weight",
      "mlp.norm.scale");
  linear("ffn_gate_inp", {count, hidden}, Role::kExact, "mlp.router", "mlp.gate");
  experts("ffn_gate_exps", {count, intermediate, hidden}, Part::kGate);
  experts("ffn_up_exps", {count, intermediate, hidden}, Part::kUp);
  experts("ffn_down_exps", {count, hidden, intermediate}, Part::kWhole);
}

std::vector<Spec> describe(const Config& config) {
  if (config.count("num_experts_per_tok") > config.count("num_local_experts"))
    fail(config.where, "num_experts_per_tok is more than num_local_experts");
  if (config.count("num_attention_heads") % config.count("num_key_value_heads") != 0)
    fail(config.where, "num_attention_heads is not a multiple of num_key_value_heads");
  const Shape table{config.count("vocab_size"), config.count("hidden_size")};
  std::vector<Spec> specs{
      {"token_embd.weight", table, Role::kDense, "model.embed_tokens.weight", "embedding.weight"}};
  for (int layer = 0; layer < config.layers(); ++layer) describe_layer(config, layer, specs);
  specs.push_back(
      {"output_norm.weight", {table[1]}, Role::kExact, "model.norm.weight", "norm.scale"});
  specs.push_back({"output.weight", table, Role::kDense, "lm_head.weight", "unembedding.weight"});
  return specs;
}

/// Where gate and up alternate.
Axis outputs_of(const Spec& spec) { return spec.shape.size() == 3 ? Axis::kRows : Axis::kColumns; }

Shape fused_shape(const Spec& spec) {
  Shape shape = spec.shape;
  if (spec.part != Part::kWhole) shape[1] *= 2;
  return shape;
}

View own_part(const Spec& spec, const View& fused, Axis axis) {
  if (spec.part == Part::kWhole) return fused;
  return every_other(fused, axis, spec.part == Part::kGate ? 0 : 1);
}

View find_original(const Config& config, const Spec& spec, Inventory& inventory) {
  Shape shape = fused_shape(spec);
  if (spec.original.find(".qkv.") == std::string::npos)
    return own_part(spec, inventory.values(spec.original, shape), outputs_of(spec));
  const int64_t queries = config.count("num_attention_heads") * config.count("head_dim");
  shape[0] = queries + 2 * config.count("num_key_value_heads") * config.count("head_dim");
  int64_t first = 0;
  if (spec.name.find("attn_k") != std::string::npos) first = queries;
  if (spec.name.find("attn_v") != std::string::npos) first = shape[0] - spec.shape[0];
  return sliced(inventory.values(spec.original, shape), first, spec.shape[0]);
}

/// Experts that are linear layers of their own, if that is how they are stored.
std::optional<View> find_singly(const Spec& spec, Inventory& inventory) {
  const std::string prefix = spec.parameter.substr(0, spec.parameter.rfind('.') + 1);
  const std::string suffix = spec.shape.size() == 3 ? ".weight" : ".bias";
  const std::string fused = spec.part == Part::kWhole ? "down_proj" : "gate_up_proj";
  const auto stack = [&](const std::string& pattern, const Shape& shape) {
    return inventory.stack(prefix + pattern + suffix, shape);
  };
  const auto has = [&](const std::string& pattern) {
    return inventory.has(prefix + numbered(pattern, 0) + ".bias");
  };
  for (const std::string& pattern : {"#." + fused, fused + "s.#"}) {
    if (has(pattern)) return own_part(spec, stack(pattern, fused_shape(spec)), outputs_of(spec));
  }
  const std::string apart = spec.part == Part::kGate ? "#.gate_proj" : "#.up_proj";
  if (spec.part != Part::kWhole && has(apart)) return stack(apart, spec.shape);
  return std::nullopt;
}

View find_experts(const Spec& spec, Inventory& inventory) {
  if (std::optional<View> view = find_singly(spec, inventory)) return *view;
  Shape shape = fused_shape(spec);
  if (spec.role != Role::kExperts || !inventory.has(spec.parameter))
    return own_part(spec, inventory.values(spec.parameter, shape), outputs_of(spec));
  std::swap(shape[1], shape[2]);
  const View stored = inventory.values(spec.parameter, shape);
  if (stored.type == io::kMxfp4) fail(stored.label, "is packed along its outputs, not its inputs");
  return transposed(own_part(spec, stored, Axis::kColumns));
}

View find(const Config& config, const Spec& spec, Inventory& inventory) {
  if (inventory.has("embedding.weight")) return find_original(config, spec, inventory);
  if (spec.parameter.find(".experts.") != std::string::npos) return find_experts(spec, inventory);
  std::string name = spec.parameter;
  if (const std::string wrapped = replaced(name, ".router.", ".router.linear.");
      !inventory.has(name) && inventory.has(wrapped)) {
    name = wrapped;
  }
  if (name == "lm_head.weight" && config["tie_word_embeddings"] == true && !inventory.has(name))
    name = "model.embed_tokens.weight";
  return inventory.values(name, spec.shape);
}

io::gguf::Keys keys_of(const Config& config) {
  config.require("swiglu_limit", config["swiglu_limit"], 7);
  config.require("attention_bias", config["attention_bias"], true);
  config.require("layer_types", config["layer_types"], alternating_layers(config));
  return common_keys(config, kCounts);
}

Config config_of(const std::string& where, const io::gguf::Keys& keys) {
  if (const auto* period = io::gguf::find(keys, "gpt-oss.attention.sliding_window_pattern");
      period != nullptr && period->integer() != 2) {
    fail(where, "gpt-oss.attention.sliding_window_pattern must be 2, got ", period->describe());
  }
  Config config = common_config(where, keys, "gpt-oss", kCounts, false);
  add_usual(config);
  return config;
}

/// The published layout, in which unpacked experts are [E, inputs, outputs].
std::vector<Named> publish(const std::vector<Tensor>& tensors, Config& config) {
  std::vector<Named> named;
  std::map<std::string, View> gates;
  int64_t packed = 0;
  for (const auto& [spec, own, was_fp8] : tensors) {
    if (spec.part == Part::kGate) {
      gates.emplace(spec.parameter, own);
      continue;
    }
    View view =
        spec.part == Part::kUp ? interleaved(gates.at(spec.parameter), own, outputs_of(spec)) : own;
    if (spec.role == Role::kExperts && view.type != io::kMxfp4) view = transposed(view);
    packed += view.type == io::kMxfp4 ? 1 : 0;
    named.push_back({spec.parameter, std::move(view)});
  }
  if (packed != 0 && packed != 2 * config.layers())
    fail(config.where, "only some experts are packed; choose --experts mxfp4 or --experts bf16");

  config.json["tie_word_embeddings"] = false;  // both are written, and a merge may set them apart
  config.json.erase("quantization_config");
  if (packed != 0) {
    config.json["quantization_config"] = {{"quant_method", "mxfp4"},
                                          {"modules_to_not_convert",
                                           {"model.layers.*.self_attn", "model.layers.*.mlp.router",
                                            "model.embed_tokens", "lm_head"}}};
  }
  return named;
}

}  // namespace

const Family kGptOss{"gpt_oss", "gpt-oss", true,      describe, find,
                     nullptr,   keys_of,   config_of, publish};

void adopt_original_gpt_oss(Config& config) {
  if (!config["model_type"].is_null() || config["rope_ntk_beta"].is_null()) return;
  const int64_t length = config.count("initial_context_length");
  const double factor = config.positive("rope_scaling_factor");
  Json& json = config.json;
  json["num_local_experts"] = config.count("num_experts");
  json["num_experts_per_tok"] = config.count("experts_per_token");
  json["max_position_embeddings"] = static_cast<int64_t>(std::min(length * factor, 0x1p40));
  json["rope_scaling"] = {{"rope_type", factor > 1 ? "yarn" : "default"},
                          {"factor", factor},
                          {"original_max_position_embeddings", length},
                          {"beta_fast", config.positive("rope_ntk_beta")},
                          {"beta_slow", config.positive("rope_ntk_alpha")},
                          {"truncate", false}};
  for (const char* key : {"num_experts", "rope_scaling_factor", "rope_ntk_alpha", "rope_ntk_beta"})
    json.erase(key);
  add_usual(config);
}

}  // namespace mxfour::convert
