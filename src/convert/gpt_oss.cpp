// gpt-oss: its settings as keys, and its tensors as views.
#include <cmath>

#include "convert/model.h"
#include "core/fail.h"
#include "io/json.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;
using io::Shape;
using io::gguf::Value;

constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxSide = int64_t{1} << 22;

class Config {
 public:
  explicit Config(const io::Path& path) : where_(path), json_(io::read_json(path)) {}

  [[nodiscard]] const std::string& where() const { return where_; }
  [[nodiscard]] const Json& operator[](const std::string& key) const { return member(json_, key); }

  [[nodiscard]] int64_t count(const std::string& key, int64_t most = kMaxSide) const {
    return io::to_integer(where_, key, (*this)[key], 1, most);
  }

  [[nodiscard]] float positive(const std::string& key, const Json& value) const {
    const float number = value.is_number() && value.get<double>() < 1e38 ? value.get<float>() : 0;
    if (!(number > 0)) fail(where_, key, " must be a positive number, got ", io::brief(value));
    return number;
  }

  /// For what GGUF has no key for, and llama.cpp takes for granted.
  void require(const std::string& key, const Json& value, const Json& assumed) const {
    if (value.is_null() || value == assumed) return;
    fail(where_, key, " is ", io::brief(value), ", and a GGUF can only mean ", io::brief(assumed));
  }

 private:
  std::string where_;
  Json json_;
};

const Json& either(const Json& first, const Json& second) {
  return first.is_null() ? second : first;
}

void check_settings(const Config& config) {
  if (config["model_type"] != "gpt_oss") {
    fail(config.where(), "model_type is ", io::brief(config["model_type"]),
         ", and only gpt_oss converts");
  }
  const Json& method = member(config["quantization_config"], "quant_method");
  if (!method.is_null() && method != "mxfp4") {
    fail(config.where(), "the model is quantised with ", io::brief(method),
         "; only MXFP4 and unquantised models convert");
  }
  config.require("swiglu_limit", config["swiglu_limit"], 7);
  config.require("attention_bias", config["attention_bias"], true);
  Json alternating = Json::array();
  for (int layer = 0; layer < config.count("num_hidden_layers", kMaxLayers); ++layer) {
    alternating.push_back(layer % 2 == 0 ? "sliding_attention" : "full_attention");
  }
  config.require("layer_types", config["layer_types"], alternating);
  if (config.count("num_experts_per_tok") > config.count("num_local_experts")) {
    fail(config.where(), "num_experts_per_tok is more than num_local_experts");
  }
  if (config.count("num_attention_heads") % config.count("num_key_value_heads") != 0) {
    fail(config.where(), "num_attention_heads is not a multiple of num_key_value_heads");
  }
}

void add_rope_keys(const Config& config, io::gguf::Keys& keys, const Reporter& reporter) {
  const Json& rope = either(config["rope_parameters"], config["rope_scaling"]);
  const auto add = [&](const std::string& name, Value value) {
    keys.emplace_back("gpt-oss.rope." + name, std::move(value));
  };
  const auto add_number = [&](const std::string& name, const std::string& key, const Json& usual) {
    add(name, Value::f32(config.positive(key, either(member(rope, key), usual))));
  };
  const Json& type = either(member(rope, "rope_type"), member(rope, "type"));
  if (type == "yarn") {
    add("scaling.type", Value::text("yarn"));
    add_number("scaling.factor", "factor", nullptr);
    const std::string original = "original_max_position_embeddings";
    add("scaling.original_context_length",
        Value::u32(io::to_integer(config.where(), original, member(rope, original), 1, INT32_MAX)));
    add_number("scaling.yarn_beta_fast", "beta_fast", 32);
    add_number("scaling.yarn_beta_slow", "beta_slow", 1);
    for (const char* key : {"attention_factor", "mscale", "mscale_all_dim"})
      config.require(key, member(rope, key), nullptr);
    if (member(rope, "truncate") != false) {
      reporter.warn(
          "YaRN's truncate is true here and false in the published model, and GGUF has no key for "
          "it");
    }
  } else if (type != "default") {
    fail(config.where(), "rope_type must be yarn or default, got ", io::brief(type));
  }
  add_number("freq_base", "rope_theta", config["rope_theta"]);
}

io::gguf::Keys keys_of(const Config& config, const Reporter& reporter) {
  constexpr std::pair<const char*, const char*> kCounts[] = {
      {"block_count", "num_hidden_layers"},
      {"context_length", "max_position_embeddings"},
      {"embedding_length", "hidden_size"},
      {"feed_forward_length", "intermediate_size"},
      {"expert_feed_forward_length", "intermediate_size"},
      {"expert_count", "num_local_experts"},
      {"expert_used_count", "num_experts_per_tok"},
      {"attention.head_count", "num_attention_heads"},
      {"attention.head_count_kv", "num_key_value_heads"},
      {"attention.key_length", "head_dim"},
      {"attention.value_length", "head_dim"},
      {"attention.sliding_window", "sliding_window"}};
  io::gguf::Keys keys;
  for (const auto& [name, key] : kCounts) {
    keys.emplace_back(std::string("gpt-oss.") + name, Value::u32(config.count(key, INT32_MAX)));
  }
  keys.emplace_back("gpt-oss.attention.layer_norm_rms_epsilon",
                    Value::f32(config.positive("rms_norm_eps", config["rms_norm_eps"])));
  add_rope_keys(config, keys, reporter);
  return keys;
}

/// Takes each tensor out of the checkpoint as it finds its place, so that what is left is unknown.
class Mapper {
 public:
  Mapper(const io::Path& folder, const Config& config, Model& model)
      : folder_(folder), left_(io::read_safetensors(folder)), config_(&config), model_(&model) {}

  void map() {
    const Shape table{model_->vocabulary, config_->count("hidden_size")};
    add("token_embd.weight", floats("model.embed_tokens.weight", table), Role::kDense);
    const View embedding = model_->views.back();
    for (int layer = 0; layer < config_->count("num_hidden_layers"); ++layer) map_layer(layer);
    add("output_norm.weight", floats("model.norm.weight", {table[1]}), Role::kExact);
    const bool is_tied =
        (*config_)["tie_word_embeddings"] == true && !left_.contains("lm_head.weight");
    add("output.weight", is_tied ? embedding : floats("lm_head.weight", table), Role::kDense);
    if (!left_.empty())
      fail(left_.begin()->second.label(), "is unknown to gpt-oss with this config");
  }

 private:
  void map_layer(int layer) {
    const std::string from = "model.layers." + std::to_string(layer) + ".";
    const std::string to = "blk." + std::to_string(layer) + ".";
    const int64_t hidden = config_->count("hidden_size");
    const int64_t intermediate = config_->count("intermediate_size");
    const int64_t experts = config_->count("num_local_experts");
    const int64_t heads = config_->count("num_attention_heads");
    const int64_t queries = heads * config_->count("head_dim");
    const int64_t values = config_->count("num_key_value_heads") * config_->count("head_dim");
    const auto linear = [&](const std::string& name, const std::string& source, const Shape& shape,
                            Role role) {
      add(to + name + ".weight", floats(from + source + ".weight", shape), role);
      add(to + name + ".bias", floats(from + source + ".bias", {shape[0]}), Role::kExact);
    };

    add(to + "attn_norm.weight", floats(from + "input_layernorm.weight", {hidden}), Role::kExact);
    linear("attn_q", "self_attn.q_proj", {queries, hidden}, Role::kDense);
    linear("attn_k", "self_attn.k_proj", {values, hidden}, Role::kDense);
    linear("attn_v", "self_attn.v_proj", {values, hidden}, Role::kDense);
    linear("attn_output", "self_attn.o_proj", {hidden, queries}, Role::kDense);
    add(to + "attn_sinks.weight", floats(from + "self_attn.sinks", {heads}), Role::kExact);
    add(to + "post_attention_norm.weight",
        floats(from + "post_attention_layernorm.weight", {hidden}), Role::kExact);
    linear("ffn_gate_inp", "mlp.router", {experts, hidden}, Role::kExact);

    const std::string fused = from + "mlp.experts.gate_up_proj";
    const View weights = matrices(fused, {experts, 2 * intermediate, hidden});
    const View biases = floats(fused + "_bias", {experts, 2 * intermediate});
    for (const int side : {0, 1}) {
      const std::string name = to + (side == 0 ? "ffn_gate_exps" : "ffn_up_exps");
      add(name + ".weight", half(weights, View::Pairs::kRows, side), Role::kExperts);
      add(name + ".bias", half(biases, View::Pairs::kColumns, side), Role::kExact);
    }
    const std::string down = from + "mlp.experts.down_proj";
    add(to + "ffn_down_exps.weight", matrices(down, {experts, hidden, intermediate}),
        Role::kExperts);
    add(to + "ffn_down_exps.bias", floats(down + "_bias", {experts, hidden}), Role::kExact);
  }

  static View half(View view, View::Pairs pairs, int side) {
    view.shape[1] /= 2;
    view.pairs = pairs;
    view.side = side;
    return view;
  }

  io::Stored take(const std::string& name, const Shape& shape) {
    auto node = left_.extract(name);
    if (node.empty()) fail(folder_, name, " is missing; expected shape ", io::to_string(shape));
    if (node.mapped().shape != shape) {
      fail(node.mapped().label(), "has shape ", io::to_string(node.mapped().shape),
           ", and the config implies ", io::to_string(shape));
    }
    return node.mapped();
  }

  View floats(const std::string& name, const Shape& shape) {
    View view = View::of(take(name, shape));
    if (!view.can_decode())
      fail(view.data.label(), "must be BF16, F16 or F32, got ", view.type().name);
    return view;
  }

  /// [E, N, K]. The tensors decide whether these are packed. Unpacked, they are stored as [E, K,
  /// N].
  View matrices(const std::string& name, const Shape& shape) {
    if (left_.contains(name)) {
      View view = floats(name, {shape[0], shape[2], shape[1]});
      view.shape = shape;
      view.transposed = true;
      return view;
    }
    if (shape[2] % 32 != 0)
      fail(config_->where(), name, " cannot be packed with rows of ", shape[2]);
    const io::Stored codes = take(name + "_blocks", {shape[0], shape[1], shape[2] / 32, 16});
    return View::packed(name, codes, take(name + "_scales", {shape[0], shape[1], shape[2] / 32}));
  }

  void add(const std::string& name, View view, Role role) {
    view.name = name;
    model_->views.push_back(std::move(view));
    model_->roles.push_back(role);
  }

  std::string folder_;
  io::Tensors left_;
  const Config* config_;
  Model* model_;
};

}  // namespace

bool is_known_model(const io::Path& folder) {
  return exists(folder / "config.json") &&
         Config(folder / "config.json")["model_type"] == "gpt_oss";
}

Model read_model(const io::Path& folder, bool with_tensors, const Reporter& reporter) {
  if (!is_directory(folder))
    fail(folder.native(), "is not a folder; name the one that holds config.json");
  const Config config(folder / "config.json");
  check_settings(config);
  Model model{"gpt-oss", keys_of(config, reporter), {}, {}, config.count("vocab_size")};
  if (with_tensors) Mapper(folder, config, model).map();
  return model;
}

}  // namespace mxfour::convert
