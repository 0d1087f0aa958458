// What sets each family apart. Biases, sinks, norms on queries and keys, tied embeddings and dense
// layers need no word here: the tensors show them.
#include "model/families.h"

#include <algorithm>
#include <cmath>

#include "core/attention_problem.h"
#include "core/fail.h"
#include "format/arithmetic.h"
#include "model/rotation.h"
#include "mxfour/loading.h"

namespace mxfour::model {
namespace {

using convert::Config;

int count(const Config& config, const std::string& key) {
  return static_cast<int>(config.count(key, INT32_MAX));
}

void require(const Config& config, const std::string& key, const io::Json& value) {
  if (!config[key].is_null() && config[key] != value)
    fail(config.where, key, " is ", io::brief(config[key]));
}

void window_every_layer(const Config& config, Architecture& a) {
  if (config["sliding_window"].is_null()) return;
  a.window = count(config, "sliding_window");
  a.windowed.assign(a.windowed.size(), true);
}

void gpt_oss(const Config& config, Architecture& a) {
  a.norms_round_first = false;
  a.top_k = count(config, "num_experts_per_tok");
  const io::Json& types = config["layer_types"];
  if (!types.is_null() && (!types.is_array() || types.size() != a.windowed.size()))
    fail(config.where, "layer_types is not a list of ", a.windowed.size());
  for (size_t i = 0; i < a.windowed.size(); ++i) {
    a.windowed[i] = types.is_null() ? i % 2 == 0 : types[i] == "sliding_attention";
    if (a.windowed[i]) a.window = count(config, "sliding_window");
    if (!a.windowed[i] && !types.is_null() && types[i] != "full_attention")
      fail(config.where, "layer_types has ", io::brief(types[i]));
  }
}

void llama(const Config& config, Architecture& /*a*/) { require(config, "hidden_act", "silu"); }

void qwen3_moe(const Config& config, Architecture& a) {
  llama(config, a);
  a.top_k = count(config, "num_experts_per_tok");
  if (config["norm_topk_prob"] != true) a.scoring = Scoring::kSoftmaxOfAll;
  if (config["use_sliding_window"] == true) window_every_layer(config, a);
}

void mixtral(const Config& config, Architecture& a) {
  llama(config, a);
  a.top_k = count(config, "num_experts_per_tok");
  a.wide_routing = true;
  window_every_layer(config, a);
}

void granite_moe(const Config& config, Architecture& a) {
  llama(config, a);
  a.top_k = count(config, "num_experts_per_tok");
  a.embedding_scale = config.positive("embedding_multiplier");
  a.attention_scale = config.positive("attention_multiplier");
  a.branch_scale = config.positive("residual_multiplier");
  std::ignore = config.positive("logits_scaling");
  a.logit_scale =
      static_cast<float>(1 / config["logits_scaling"].get<double>());  // as Python would
}

std::vector<int> ratios_of(const Config& config) {
  const io::Json& types = config["layer_types"];
  if (!types.is_array() || std::ssize(types) != config.layers())
    fail(config.where, "layer_types is not a list of ", config.layers());
  std::vector<int> ratios;
  for (const io::Json& type : types) {
    const bool is_fine = type == "compressed_sparse_attention";
    ratios.push_back(is_fine ? kFineRatio : type == "sliding_attention" ? 0 : kCoarseRatio);
    if (ratios.back() != 0 &&
        (!type.is_string() ||
         io::member(config["compress_rates"], type.get<std::string>()) != ratios.back()))
      fail(config.where, "compress_rates is ", io::brief(config["compress_rates"]));
  }
  return ratios;
}

void deepseek_v4(const Config& config, Architecture& a) {
  llama(config, a);
  require(config, "scoring_func", "sqrtsoftplus");
  require(config, "index_head_dim", kIndexSize);
  const auto having = [&](const std::string& key, const auto& is_allowed) {
    if (!is_allowed(count(config, key))) fail(config.where, key, " is ", count(config, key));
    return count(config, key);
  };
  for (const char* key : {"q_lora_rank", "moe_intermediate_size"})
    having(key, [](int value) { return value % 32 == 0; });
  const auto frequencies = [&](const std::string& kind) {
    Config own = config;
    own.json["rope_parameters"] = io::member(config["rope_parameters"], kind);
    const Turning turning = describe_rotation(own, a, 2 * kTurnedPairs);
    if (turning.amplitude != 1) fail(config.where, "attention_factor is not 1");
    return turning.frequencies;
  };
  a.norms_round_first = false;
  a.top_k = count(config, "num_experts_per_tok");
  a.scoring = Scoring::kSqrtSoftplus;
  a.wide_routing = true;
  window_every_layer(config, a);
  a.frequencies = frequencies("main");
  const bool quantises = config["qdq"] != false;
  const bool is_v41 = config["is_v41_drafter"] == true;
  a.v4 = {{having("num_attention_heads", [](int heads) { return heads % 4 == 0; }),
           having("head_dim", [](int size) { return size == 128 || size == 512; }),
           having("sliding_window", [](int window) { return window >= kCoarseRatio; }),
           having("index_n_heads", [](int heads) { return heads <= 64; }),
           count(config, "index_topk"), quantises && !is_v41, is_v41},
          quantises ? qdq_block(is_v41 ? Recipe::kDeepSeekV41 : Recipe::kDeepSeekV4) : 0,
          ratios_of(config),
          frequencies("compress"),
          count(config, "hc_mult"),
          count(config, "hc_sinkhorn_iters"),
          config.positive("hc_eps"),
          config.positive("routed_scaling_factor"),
          config.positive("swiglu_limit")};
}

struct Family {
  const char* model_type;
  void (*describe)(const Config&, Architecture&);
};

constexpr Family kFamilies[] = {{"deepseek_v4", deepseek_v4}, {"gpt_oss", gpt_oss},
                                {"granitemoe", granite_moe},  {"llama", llama},
                                {"mixtral", mixtral},         {"qwen3_moe", qwen3_moe}};

}  // namespace

Architecture describe(const Config& config) {
  const auto* family = std::ranges::find_if(
      kFamilies, [&](const Family& each) { return config["model_type"] == each.model_type; });
  if (family == std::end(kFamilies))
    fail(config.where, "model_type is ", io::brief(config["model_type"]));
  require(config, "is_causal", true);

  Architecture a;
  a.heads = count(config, "num_attention_heads");
  a.kv_heads =
      config["num_key_value_heads"].is_null() ? a.heads : count(config, "num_key_value_heads");
  a.head_size = config["head_dim"].is_null() ? count(config, "hidden_size") / a.heads
                                             : count(config, "head_dim");
  a.context = std::min(count(config, "max_position_embeddings"), kMaxPosition);
  a.windowed.resize(config.layers());
  a.eps = config.positive("rms_norm_eps");
  a.norms_round_first = true;
  a.attention_scale = 1 / std::sqrt(static_cast<float>(a.head_size));
  family->describe(config, a);
  if (a.v4) return a;
  if (a.head_size != 32 && a.head_size != 64 && a.head_size != 128)
    fail(config.where, "head_dim is ", a.head_size);
  const Turning turning = describe_rotation(config, a, a.head_size);
  a.frequencies = turning.frequencies;
  a.amplitude = turning.amplitude;
  return a;
}

}  // namespace mxfour::model

mxfour::Architecture mxfour::describe(std::string_view config) {
  return model::describe({"config", io::parse_json("config", config)});
}
