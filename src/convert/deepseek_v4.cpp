// DeepSeek-V4 in its published layout: its settings as keys, and its tensors.
#include "convert/arrange.h"
#include "convert/config.h"
#include "convert/family.h"
#include "convert/fp8.h"
#include "convert/retype.h"
#include "core/fail.h"

namespace mxfour::convert {
namespace {

using io::Shape;
using io::gguf::Value;

constexpr KeyName kCounts[] = {{"expert_used_count", "num_experts_per_tok"},
                               {"attention.key_length", "head_dim"},
                               {"attention.value_length", "head_dim"},
                               {"attention.sliding_window", "sliding_window"},
                               {"expert_count", "n_routed_experts"},
                               {"expert_feed_forward_length", "moe_intermediate_size"},
                               {"expert_shared_count", "n_shared_experts"},
                               {"rope.dimension_count", "qk_rope_head_dim"},
                               {"attention.q_lora_rank", "q_lora_rank"},
                               {"attention.indexer.head_count", "index_n_heads"},
                               {"attention.indexer.key_length", "index_head_dim"},
                               {"attention.indexer.top_k", "index_topk"},
                               {"attention.output_group_count", "o_groups"},
                               {"attention.output_lora_rank", "o_lora_rank"},
                               {"hyper_connection.count", "hc_mult"},
                               {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"}};
constexpr uint32_t kSqrtSoftplus = 4;
constexpr int64_t kMaxStreams = 64;
constexpr int64_t kIndexedRatio = 4;  // such layers overlap their windows, and have an indexer

int64_t hash_layers(const Config& config) {
  return io::to_integer(config.where, "num_hash_layers", config["num_hash_layers"], 0,
                        config.layers());
}

/// One for each layer, and then the drafter's.
std::vector<int64_t> compress_ratios(const Config& config) {
  const io::Json& list = config["compress_ratios"];
  if (!list.is_array() || std::ssize(list) < config.layers() || list.size() > kMaxLayers)
    fail(config.where, "compress_ratios must have an entry for each layer, got ", io::brief(list));
  for (const io::Json& ratio : list) {
    if (!ratio.is_number_integer() || (ratio != 0 && ratio != kIndexedRatio && ratio != 128))
      fail(config.where, "compress_ratios must be 0, 4 or 128, got ", io::brief(ratio));
  }
  return list;
}

/// Adds one layer's tensors.
class Layer {
 public:
  Layer(const Config& config, int layer, std::vector<Spec>& specs)
      : config_(&config), number_(std::to_string(layer) + "."), specs_(&specs) {}

  void add_connections() {
    const int64_t streams = config_->count("hc_mult", kMaxStreams);
    const int64_t mixes = (2 + streams) * streams;
    for (const std::string place : {"attn", "ffn"}) {
      const std::string site = "hc_" + place;
      add(site + "_fn.weight", {mixes, streams * hidden()}, site + "_fn", place + "_hc.fn");
      add(site + "_base.weight", {mixes}, site + "_base", place + "_hc.base");
      add(site + "_scale.weight", {3}, site + "_scale", place + "_hc.scale");
    }
  }

  void add_attention(int64_t ratio) {
    const int64_t heads = count("num_attention_heads");
    const int64_t width = count("head_dim");
    const int64_t rank = count("q_lora_rank");
    const int64_t groups = count("o_groups");
    const int64_t outputs = groups * count("o_lora_rank");
    if (heads % groups != 0) fail(config_->where, "o_groups does not divide num_attention_heads");
    add("attn_norm.weight", {hidden()}, "attn_norm.weight", "input_layernorm.weight");
    add("attn_sinks.weight", {heads}, "attn.attn_sink");
    linear("attn_q_a", {rank, hidden()}, "attn.wq_a", "self_attn.q_a_proj");
    add("attn_q_a_norm.weight", {rank}, "attn.q_norm.weight", "self_attn.q_a_norm.weight");
    linear("attn_q_b", {heads * width, rank}, "attn.wq_b", "self_attn.q_b_proj");
    linear("attn_kv", {width, hidden()}, "attn.wkv", "self_attn.kv_proj");
    add("attn_kv_a_norm.weight", {width}, "attn.kv_norm.weight", "self_attn.kv_norm.weight");
    add("attn_output_a.weight", {outputs, heads / groups * width}, "attn.wo_a.weight");
    linear("attn_output_b", {hidden(), outputs}, "attn.wo_b", "self_attn.o_b_proj");
    if (ratio != 0)
      compressor("attn_compressor_", ratio, width, "attn.compressor.", "self_attn.compressor.");
    if (ratio != kIndexedRatio) return;

    const std::string module = "self_attn.compressor.indexer.";
    const int64_t index_heads = count("index_n_heads");
    const int64_t index_width = count("index_head_dim");
    linear("indexer.proj", {index_heads, hidden()}, "attn.indexer.weights_proj",
           module + "scorer.weights_proj");
    linear("indexer.attn_q_b", {index_heads * index_width, rank}, "attn.indexer.wq_b",
           module + "q_b_proj");
    compressor("indexer_compressor_", ratio, index_width, "attn.indexer.compressor.", module);
  }

  void add_experts(bool is_hashed) {
    const int64_t experts = count("n_routed_experts");
    const int64_t inner = count("moe_intermediate_size");
    const int64_t shared = inner * count("n_shared_experts");
    add("ffn_norm.weight", {hidden()}, "ffn_norm.weight", "post_attention_layernorm.weight");
    linear("ffn_gate_inp", {experts, hidden()}, "ffn.gate", "mlp.gate");
    if (is_hashed) {
      add("ffn_gate_tid2eid.weight", {count("vocab_size"), count("num_experts_per_tok")},
          "ffn.gate.tid2eid");
    } else {
      add("exp_probs_b.bias", {experts}, "ffn.gate.bias");
    }
    routed("ffn_gate_exps", {experts, inner, hidden()}, "w1", Part::kGate);
    routed("ffn_up_exps", {experts, inner, hidden()}, "w3", Part::kUp);
    routed("ffn_down_exps", {experts, hidden(), inner}, "w2", Part::kWhole);
    const std::string original = "ffn.shared_experts.";
    const std::string module = "mlp.shared_experts.";
    linear("ffn_gate_shexp", {shared, hidden()}, original + "w1", module + "gate_proj");
    linear("ffn_up_shexp", {shared, hidden()}, original + "w3", module + "up_proj");
    linear("ffn_down_shexp", {hidden(), shared}, original + "w2", module + "down_proj");
  }

 private:
  [[nodiscard]] int64_t count(const std::string& key) const { return config_->count(key); }
  [[nodiscard]] int64_t hidden() const { return count("hidden_size"); }

  Spec& add(const std::string& name, const Shape& shape, const std::string& original,
            const std::string& parameter = "") {
    specs_->push_back({"blk." + number_ + name, shape,
                       shape.size() == 1 ? Role::kExact : Role::kKept,
                       parameter.empty() ? "" : "model.layers." + number_ + parameter,
                       "layers." + number_ + original});
    specs_->back().is_fp8 = original.starts_with("attn.w") ||
                            original.starts_with("attn.indexer.wq_b") ||
                            original.starts_with("ffn.shared_experts.");
    return specs_->back();
  }

  void linear(const std::string& name, const Shape& shape, const std::string& original,
              const std::string& module) {
    add(name + ".weight", shape, original + ".weight", module + ".weight");
  }

  void compressor(const std::string& name, int64_t ratio, int64_t width,
                  const std::string& original, const std::string& module) {
    const int64_t outputs = ratio == kIndexedRatio ? 2 * width : width;
    linear(name + "kv", {outputs, hidden()}, original + "wkv", module + "kv_proj");
    linear(name + "gate", {outputs, hidden()}, original + "wgate", module + "gate_proj");
    add(name + "ape.weight", {ratio, outputs}, original + "ape");
    add(name + "norm.weight", {width}, original + "norm.weight");
  }

  void routed(const std::string& name, const Shape& shape, const std::string& matrix, Part part) {
    Spec& spec = add(name + ".weight", shape, "ffn.experts.#." + matrix + ".weight");
    spec.role = Role::kExperts;
    spec.parameter = "model.layers." + number_ + "mlp.experts." +
                     (part == Part::kWhole ? "down_proj" : "gate_up_proj");
    spec.part = part;
  }

  const Config* config_;
  std::string number_;
  std::vector<Spec>* specs_;
};

std::vector<Spec> describe(const Config& config) {
  if (config.count("num_experts_per_tok") > config.count("n_routed_experts"))
    fail(config.where, "num_experts_per_tok is more than n_routed_experts");
  const int64_t hidden = config.count("hidden_size");
  const int64_t streams = config.count("hc_mult", kMaxStreams);
  const Shape table{config.count("vocab_size"), hidden};
  std::vector<Spec> specs{
      {"token_embd.weight", table, Role::kKept, "model.embed_tokens.weight", "embed.weight"}};
  const std::vector<int64_t> ratios = compress_ratios(config);
  for (int index = 0; index < config.layers(); ++index) {
    Layer layer(config, index, specs);
    layer.add_connections();
    layer.add_attention(ratios[index]);
    layer.add_experts(index < hash_layers(config));
  }
  specs.insert(
      specs.end(),
      {{"output_hc_fn.weight",
        {streams, streams * hidden},
        Role::kKept,
        "model.hc_head.hc_fn",
        "hc_head_fn"},
       {"output_hc_base.weight", {streams}, Role::kExact, "model.hc_head.hc_base", "hc_head_base"},
       {"output_hc_scale.weight", {1}, Role::kExact, "model.hc_head.hc_scale", "hc_head_scale"},
       {"output_norm.weight", {hidden}, Role::kExact, "model.norm.weight", "norm.weight"},
       {"output.weight", table, Role::kKept, "lm_head.weight", "head.weight"}});
  return specs;
}

View find(const Config& config, const Spec& spec, Inventory& inventory) {
  if (spec.original.ends_with("tid2eid")) {
    return indices(stored_view(inventory.take(spec.original, spec.shape)),
                   config.count("n_routed_experts"));
  }
  if (spec.role != Role::kExperts) return inventory.values(spec.original, spec.shape);
  return inventory.stack(spec.original, spec.shape);
}

std::vector<Named> set_aside(const Config& config, Inventory& inventory, const Reporter& reporter) {
  for (int layer = 0; layer < hash_layers(config); ++layer) {
    const std::string bias = "layers." + std::to_string(layer) + ".ffn.gate.bias";
    if (!inventory.take_all(bias).empty())
      reporter.warn(bias + " is left out: a hash layer has no use for it");
  }
  std::vector<Named> drafter;
  for (const io::Stored& tensor : inventory.take_all("mtp."))
    drafter.push_back({tensor.name, stored_view(tensor)});
  return drafter;
}

io::gguf::Keys keys_of(const Config& config) {
  config.require("scoring_func", config["scoring_func"], "sqrtsoftplus");
  config.require("hidden_act", config["hidden_act"], "silu");
  config.require("num_key_value_heads", config["num_key_value_heads"], 1);
  Value limits = Value::array(io::gguf::Kind::kF32);
  for (int layer = 0; layer < config.layers(); ++layer)
    limits.append(Value::f32(config.positive("swiglu_limit")));
  Value ratios = Value::array(io::gguf::Kind::kI32);
  for (const int64_t ratio : compress_ratios(config)) ratios.append(Value::i32(ratio));

  io::gguf::Keys keys = common_keys(config, kCounts);
  keys.insert(
      keys.end(),
      {{"embedding_length_out",
        Value::u32(config.count("hc_mult", kMaxStreams) * config.count("hidden_size"))},
       {"expert_gating_func", Value::u32(kSqrtSoftplus)},
       {"expert_weights_scale", Value::f32(config.positive("routed_scaling_factor"))},
       {"expert_weights_norm", Value::boolean(config["norm_topk_prob"] != false)},
       {"hash_layer_count", Value::u32(hash_layers(config))},
       {"swiglu_clamp_exp", limits},
       {"swiglu_clamp_shexp", limits},
       {"attention.compress_ratios", ratios},
       {"attention.compress_rope_freq_base", Value::f32(config.positive("compress_rope_theta"))},
       {"hyper_connection.epsilon", Value::f32(config.positive("hc_eps"))}});
  return keys;
}

Config config_of(const std::string& where, const io::gguf::Keys& keys) {
  const auto key = [&](const std::string& name) {
    return io::gguf::find(keys, "deepseek4." + name);
  };
  const auto list = [&](const std::string& name) {
    io::Json items = io::Json::array();
    if (key(name) == nullptr) fail(where, "has no deepseek4.", name);
    key(name)->for_each_item([&](const Value& item) { items.push_back(json_of(&item)); });
    return items;
  };
  if (json_of(key("expert_gating_func")) != kSqrtSoftplus)
    fail(where, "deepseek4.expert_gating_func must be ", kSqrtSoftplus);
  const io::Json limits = list("swiglu_clamp_exp");
  if (limits.empty() || limits != io::Json(limits.size(), limits[0]) ||
      limits != list("swiglu_clamp_shexp"))
    fail(where, "all of deepseek4.swiglu_clamp_exp and swiglu_clamp_shexp must be equal");

  Config config = common_config(where, keys, "deepseek4", kCounts, true);
  config.json.update({{"architectures", {"DeepseekV4ForCausalLM"}},
                      {"model_type", "deepseek_v4"},
                      {"scoring_func", "sqrtsoftplus"},
                      {"tie_word_embeddings", false},
                      {"routed_scaling_factor", json_of(key("expert_weights_scale"))},
                      {"norm_topk_prob", json_of(key("expert_weights_norm")) == true},
                      {"num_hash_layers", json_of(key("hash_layer_count"))},
                      {"swiglu_limit", limits[0]},
                      {"compress_ratios", list("attention.compress_ratios")},
                      {"compress_rope_theta", json_of(key("attention.compress_rope_freq_base"))},
                      {"hc_eps", json_of(key("hyper_connection.epsilon"))}});
  std::ignore = keys_of(config);  // which checks them
  return config;
}

/// With MXFP4 experts, a matrix that was FP8 is so again unless a merge has changed it.
std::vector<Named> publish(const std::vector<Tensor>& tensors, Config& config) {
  const auto count_experts = [&](bool are_packed) {
    return std::ranges::count_if(tensors, [&](const Tensor& each) {
      return each.spec.role == Role::kExperts && (each.view.type == io::kMxfp4) == are_packed;
    });
  };
  const bool is_packed = count_experts(true) > 0;
  if (is_packed && count_experts(false) > 0)
    fail(config.where, "only some experts are packed; choose --experts mxfp4 or --experts bf16");
  const io::Json small{32, 32};
  const int block =
      io::member(config["quantization_config"], "weight_block_size") == small ? 32 : 128;

  std::vector<Named> named;
  std::vector<std::string> unquantised;
  for (const auto& [spec, view, was_fp8] : tensors) {
    const auto module = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
    if (spec.role == Role::kExperts) {
      for (int64_t expert = 0; View & matrix : matrices_of(view))
        named.push_back({numbered(spec.original, expert++), std::move(matrix)});
    } else if (view.type == io::kI32) {
      named.push_back({spec.original, indices(view, config.count("n_routed_experts"), io::kI64)});
    } else if (const auto fp8 =
                   is_packed && spec.is_fp8 ? as_exact_fp8(view, block) : std::nullopt) {
      named.push_back({spec.original, fp8->codes});
      named.push_back({module(spec.original) + ".scale", fp8->scales});
    } else {
      named.push_back({spec.original, view});
      if (spec.is_fp8 && !spec.parameter.empty()) unquantised.push_back(module(spec.parameter));
    }
  }
  config.json.erase("expert_dtype");
  if (!is_packed) {
    config.json.erase("quantization_config");
    return named;
  }
  config.json["expert_dtype"] = "fp4";
  io::Json& settings = config.json["quantization_config"];
  if (settings.is_null()) settings = {{"activation_scheme", "dynamic"}, {"fmt", "e4m3"}};
  settings.update(
      {{"quant_method", "fp8"}, {"scale_fmt", "ue8m0"}, {"weight_block_size", {block, block}}});
  if (!unquantised.empty()) settings["modules_to_not_convert"] = unquantised;
  return named;
}

}  // namespace

const Family kDeepSeekV4{"deepseek_v4", "deepseek4", false,     describe, find,
                         set_aside,     keys_of,     config_of, publish};

}  // namespace mxfour::convert
