// Llama, and the three families that put experts in its layers: Mixtral, Granite MoE and Qwen3-MoE.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "convert/arrange.h"
#include "convert/config.h"
#include "convert/family.h"
#include "core/fail.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;
using io::Shape;
using io::gguf::Value;

/// The names within a layer: transformers' own, and those of the published files.
struct Names {
  std::string block = "mlp.";
  std::string router = "gate";
  std::string stored_block = "mlp.";
  std::string stored_router = "gate";
  std::array<std::string, 3> single{"down_proj", "gate_proj", "up_proj"};  // by Part
};

bool is(const Config& config, const Family& family) {
  return config["model_type"] == Json(family.model_type);
}

Names names_of(const Config& config) {
  if (is(config, kMixtral))
    return {.stored_block = "block_sparse_moe.", .single = {"w2", "w1", "w3"}};
  if (is(config, kGraniteMoe))
    return {"block_sparse_moe.", "router", "block_sparse_moe.", "router.layer"};
  return {};
}

/// With what older files leave out, and under one spelling.
Config completed(Config config) {
  const auto fill = [&](const char* key, const Json& value) {
    if (config[key].is_null()) config.json[key] = value;
  };
  fill("num_key_value_heads", config.count("num_attention_heads"));
  fill("head_dim", config.count("hidden_size") / config.count("num_attention_heads"));
  fill("num_local_experts", Json(config["num_experts"]));
  fill("rope_theta", is(config, kMixtral) ? 1e6 : 1e4);
  return config;
}

bool has_experts(const Config& config, int layer) {
  if (!is(config, kQwen3Moe)) return !is(config, kLlama);
  const Json& dense = config["mlp_only_layers"];
  const int64_t step =
      config["decoder_sparse_step"].is_null() ? 1 : config.count("decoder_sparse_step");
  return (layer + 1) % step == 0 && std::find(dense.begin(), dense.end(), layer) == dense.end();
}

void describe_layer(const Config& config, int layer, std::vector<Spec>& specs) {
  const std::string number = std::to_string(layer) + ".";
  const std::string prefix = "model.layers." + number;
  const auto add = [&](const std::string& name, const Shape& shape, Role role,
                       const std::string& parameter) -> Spec& {
    specs.push_back({"blk." + number + name, shape, role, prefix + parameter, prefix + parameter});
    return specs.back();
  };
  const auto linear = [&](const std::string& name, const Shape& shape, Role role,
                          const std::string& module, int64_t paired = 0) {
    add(name + ".weight", shape, role, module + ".weight").paired_rows = paired;
    if (config[name.starts_with("attn") ? "attention_bias" : "mlp_bias"] == true)
      add(name + ".bias", {shape[0]}, Role::kExact, module + ".bias").paired_rows = paired;
  };
  const bool is_qwen = is(config, kQwen3Moe);
  const int64_t hidden = config.count("hidden_size");
  const int64_t head = config.count("head_dim");
  const int64_t queries = config.count("num_attention_heads") * head;
  const int64_t values = config.count("num_key_value_heads") * head;

  add("attn_norm.weight", {hidden}, Role::kExact, "input_layernorm.weight");
  linear("attn_q", {queries, hidden}, Role::kDense, "self_attn.q_proj", is_qwen ? 0 : head);
  linear("attn_k", {values, hidden}, Role::kDense, "self_attn.k_proj", is_qwen ? 0 : head);
  linear("attn_v", {values, hidden}, Role::kDense, "self_attn.v_proj");
  linear("attn_output", {hidden, queries}, Role::kDense, "self_attn.o_proj");
  if (is_qwen) {
    add("attn_q_norm.weight", {head}, Role::kExact, "self_attn.q_norm.weight");
    add("attn_k_norm.weight", {head}, Role::kExact, "self_attn.k_norm.weight");
  }
  add("ffn_norm.weight", {hidden}, Role::kExact, "post_attention_layernorm.weight");

  if (!has_experts(config, layer)) {  // only a model without any experts has its MLPs packed
    const Role role = is_qwen ? Role::kDense : Role::kExperts;
    const int64_t width = config.count("intermediate_size");
    linear("ffn_gate", {width, hidden}, role, "mlp.gate_proj");
    linear("ffn_up", {width, hidden}, role, "mlp.up_proj");
    linear("ffn_down", {hidden, width}, role, "mlp.down_proj");
    return;
  }
  const Names names = names_of(config);
  const int64_t count = config.count("num_local_experts");
  const int64_t width = config.count(is_qwen ? "moe_intermediate_size" : "intermediate_size");
  if (config.count("num_experts_per_tok") > count)
    fail(config.where, "num_experts_per_tok is more than the number of experts");
  add("ffn_gate_inp.weight", {count, hidden}, Role::kExact, names.block + names.router + ".weight")
      .original = prefix + names.stored_block + names.stored_router + ".weight";
  const auto experts = [&](const std::string& name, const Shape& shape, Part part) {
    Spec& spec =
        add(name, shape, Role::kExperts,
            names.block + (part == Part::kWhole ? "experts.down_proj" : "experts.gate_up_proj"));
    spec.part = part;
    spec.original = prefix + names.stored_block + "experts.#." +
                    names.single.at(static_cast<size_t>(part)) + ".weight";
  };
  experts("ffn_gate_exps.weight", {count, width, hidden}, Part::kGate);
  experts("ffn_up_exps.weight", {count, width, hidden}, Part::kUp);
  experts("ffn_down_exps.weight", {count, hidden, width}, Part::kWhole);
}

std::vector<Spec> describe(const Config& given) {
  const Config config = completed(given);
  if (config.count("num_attention_heads") % config.count("num_key_value_heads") != 0)
    fail(config.where, "num_attention_heads is not a multiple of num_key_value_heads");
  if (config.count("head_dim") % 2 != 0) fail(config.where, "head_dim is odd");
  const Shape table{config.count("vocab_size"), config.count("hidden_size")};
  std::vector<Spec> specs;
  const auto add = [&](const char* name, const Shape& shape, Role role, const char* parameter) {
    specs.push_back({name, shape, role, parameter, parameter});
  };
  add("token_embd.weight", table, Role::kDense, "model.embed_tokens.weight");
  for (int layer = 0; layer < config.layers(); ++layer) describe_layer(config, layer, specs);
  add("output_norm.weight", {table[1]}, Role::kExact, "model.norm.weight");
  add("output.weight", table, Role::kDense, "lm_head.weight");
  return specs;
}

/// Granite's files hold all experts in two tensors.
std::string granites_name(const Spec& spec) {
  return spec.parameter.substr(0, spec.parameter.rfind("experts.")) +
         (spec.part == Part::kWhole ? "output_linear.weight" : "input_linear.weight");
}

View find(const Config& config, const Spec& spec, Inventory& inventory) {
  if (spec.shape.size() < 3) {
    const bool is_tied = spec.name == "output.weight" && config["tie_word_embeddings"] == true;
    if (inventory.has(spec.parameter)) return inventory.values(spec.parameter, spec.shape);
    return inventory.values(is_tied ? "model.embed_tokens.weight" : spec.original, spec.shape);
  }
  for (const std::string& name : {spec.parameter, granites_name(spec)}) {
    if (!inventory.has(name)) continue;
    if (spec.part == Part::kWhole) return inventory.values(name, spec.shape);
    const int64_t rows = spec.shape[1];
    return sliced(inventory.values(name, {spec.shape[0], 2 * rows, spec.shape[2]}),
                  spec.part == Part::kUp ? rows : 0, rows);
  }
  return inventory.stack(spec.original, spec.shape);
}

/// Older files hold the rotation's frequencies, which follow from the config.
std::vector<Named> set_aside(const Config& config, Inventory& inventory,
                             const Reporter& /*reporter*/) {
  for (int layer = 0; layer < config.layers(); ++layer)
    inventory.take_all("model.layers." + std::to_string(layer) + ".self_attn.rotary_emb.inv_freq");
  return {};
}

void refuse_what_has_no_key(const Config& config) {
  config.require("hidden_act", config["hidden_act"], "silu");
  for (const Json* settings : {&config.json, &config.rope()})
    config.require("partial_rotary_factor", member(*settings, "partial_rotary_factor"), 1);
  if (is(config, kMixtral) && config["sliding_window"] < config["max_position_embeddings"])
    config.require("sliding_window", config["sliding_window"], nullptr);
  if (!is(config, kQwen3Moe)) return;
  config.require("norm_topk_prob", config["norm_topk_prob"] == true, true);
  config.require("use_sliding_window", config["use_sliding_window"], false);
  config.require("attention_bias", config["attention_bias"], false);
  config.require("mlp_only_layers", config["mlp_only_layers"], Json::array());
  config.require("decoder_sparse_step", config["decoder_sparse_step"], 1);
}

io::gguf::Keys keys_of(const Config& given) {
  Config config = completed(given);
  refuse_what_has_no_key(config);
  if (config.rope_type().is_null() || config.rope_type() == "llama3") {  // which is a tensor
    config.json["rope_parameters"] = {{"rope_type", "default"},
                                      {"rope_theta", member(config.rope(), "rope_theta")}};
  }
  std::vector<KeyName> counts{{"feed_forward_length", "intermediate_size"}};
  const auto add = [&](std::initializer_list<KeyName> more) { counts.insert(counts.end(), more); };
  if (is(config, kLlama) || !given["head_dim"].is_null())
    add({{"attention.key_length", "head_dim"}, {"attention.value_length", "head_dim"}});
  if (!is(config, kLlama))
    add({{"expert_count", "num_local_experts"}, {"expert_used_count", "num_experts_per_tok"}});
  if (is(config, kQwen3Moe)) {
    add({{"expert_feed_forward_length", "moe_intermediate_size"}});
  } else {
    add({{"vocab_size", "vocab_size"}, {"rope.dimension_count", "head_dim"}});
  }
  io::gguf::Keys keys = common_keys(config, counts);
  if (!is(config, kGraniteMoe)) return keys;
  for (const auto& [name, key] : {KeyName{"attention.scale", "attention_multiplier"},
                                  {"embedding_scale", "embedding_multiplier"},
                                  {"residual_scale", "residual_multiplier"},
                                  {"logit_scale", "logits_scaling"}})
    keys.emplace_back(name, Value::f32(config.positive(key)));
  return keys;
}

/// Llama 3's rotation, as what each pair's frequency is divided by.
std::vector<Named> derive(const Config& given) {
  const Config config = completed(given);
  if (config.rope_type() != "llama3") return {};
  if (is(config, kQwen3Moe)) config.require("rope_type", config.rope_type(), "yarn");
  const auto number = [&](const std::string& key) -> double {
    const Json& own = member(config.rope(), key);
    return config.positive(key, own.is_null() ? config[key] : own);
  };
  const double low = number("low_freq_factor");
  const double high = number("high_freq_factor");
  std::vector<float> divisors(config.count("head_dim") / 2);
  for (size_t pair = 0; pair < divisors.size(); ++pair) {
    const double turns = number("original_max_position_embeddings") / (2 * std::numbers::pi) /
                         std::pow(number("rope_theta"), 1.0 * pair / divisors.size());
    const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    divisors[pair] = static_cast<float>(1 / (kept + (1 - kept) / number("factor")));
  }
  const auto read = [divisors](Window window, uint8_t* out) {
    std::copy_n(&divisors[window.column], window.columns, reinterpret_cast<float*>(out));
  };
  return {{"rope_freqs.weight", {config.where, {std::ssize(divisors)}, io::kF32, read}}};
}

/// compressed-tensors' description of MXFP4 weights under 16-bit activations.
Json packed_but_for(const Json& ignored) {
  const Json weights{{"num_bits", 4},       {"type", "float"},  {"symmetric", true},
                     {"strategy", "group"}, {"group_size", 32}, {"scale_dtype", "torch.uint8"}};
  return {{"quant_method", "compressed-tensors"},
          {"format", kPackedFormat},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", {{"targets", {"Linear"}}, {"weights", weights}}}}},
          {"ignore", ignored}};
}

/// The published layout. Packed experts are linear layers of their own, in Granite too.
std::vector<Named> publish(const std::vector<Tensor>& tensors, Config& config) {
  std::vector<Named> named;
  Json unpacked = Json::array({"lm_head"});
  std::set<bool> are_packed;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [spec, view, was_fp8] = tensors[i];
    if (spec.role == Role::kExperts) are_packed.insert(view.type == io::kMxfp4);
    if (spec.shape.size() < 3) {
      named.push_back({spec.original, view});
      if (spec.shape.size() == 2 && view.type != io::kMxfp4 && spec.name.starts_with("blk."))
        unpacked.push_back(spec.original.substr(0, spec.original.rfind('.')));
    } else if (!is(config, kGraniteMoe) || view.type == io::kMxfp4) {
      int expert = 0;
      for (View& matrix : matrices_of(view))
        named.push_back({numbered(spec.original, expert++), std::move(matrix)});
    } else if (spec.part != Part::kGate) {
      named.push_back(
          {granites_name(spec), spec.part == Part::kUp ? joined(tensors[i - 1].view, view) : view});
    }
  }
  if (are_packed.size() > 1)
    fail(config.where, "only some experts are packed; choose --experts mxfp4 or --experts bf16");
  config.json["tie_word_embeddings"] = tensors.back().spec.name != "output.weight";
  config.json.erase("quantization_config");
  if (are_packed.contains(true)) config.json["quantization_config"] = packed_but_for(unpacked);
  return named;
}

constexpr Family kin(std::string_view model_type, std::string_view architecture) {
  return {model_type, architecture, false,   describe, find, set_aside,
          keys_of,    nullptr,      publish, derive,   true};
}

}  // namespace

const Family kLlama = kin("llama", "llama");
const Family kMixtral = kin("mixtral", "llama");
const Family kGraniteMoe = kin("granitemoe", "granitemoe");
const Family kQwen3Moe = kin("qwen3_moe", "qwen3moe");

}  // namespace mxfour::convert
