#include "convert/adapter.h"

#include <algorithm>
#include <cmath>

#include "convert/config.h"
#include "convert/factors.h"
#include "core/fail.h"
#include "io/pattern.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

using io::Json;

constexpr auto kSettings = "adapter_config.json";
constexpr auto kWeights = "adapter_model.safetensors";
constexpr auto kPrefix = "base_model.model.";
constexpr size_t kMaxPatterns = 8192;

class Settings {
 public:
  explicit Settings(const io::Path& path) {
    config_ = {path, io::read_json(path, [&](auto keys, const Json& value) {
                 // In the file's order, since the first that matches counts.
                 if (keys.size() != 2 || keys[0] != "alpha_pattern") return false;
                 if (alphas_.size() == kMaxPatterns)
                   fail(path.native(), "has more than the limit of ", kMaxPatterns, " patterns");
                 alphas_.emplace_back(keys[1], value);
                 return true;
               })};
    if (config_["peft_type"] != "LORA")
      fail(config_.where, "peft_type is ", io::brief(config_["peft_type"]), ", and must be LORA");
    for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out",
                            "arrow_config", "layer_replication", "alora_invocation_tokens"}) {
      if (!config_[key].is_null() && config_[key] != false)
        fail(config_.where, key, " is set, so the adapter is not a plain low-rank update");
    }
    const Json& start = config_["init_lora_weights"];
    for (const char* method : {"pissa", "olora", "corda", "loftq", "lora_ga"}) {
      if (start.is_string() && start.get<std::string>().starts_with(method))
        fail(config_.where, "init_lora_weights is ", io::brief(start), ", which changed the model");
    }
  }

  [[nodiscard]] float alpha() const { return config_.positive("lora_alpha"); }

  /// What PEFT multiplies B A by.
  [[nodiscard]] double scale(const std::string& target, int64_t rank) const {
    const auto own = std::ranges::find_if(alphas_, [&](const auto& entry) {
      return io::ends_in_pattern(config_.where, target, entry.first);
    });
    if (own != alphas_.end())
      std::ignore = config_.positive("alpha_pattern's " + own->first, own->second);
    const double value = own != alphas_.end() ? own->second : config_["lora_alpha"];
    return value / (config_["use_rslora"] == true ? std::sqrt(rank) : static_cast<double>(rank));
  }

 private:
  std::vector<std::pair<std::string, Json>> alphas_;
  Config config_;
};

class Reader {
 public:
  Reader(const io::Path& folder, bool is_transposed, bool has_one_alpha)
      : settings_(folder / kSettings),
        inventory_(folder / kWeights, io::read_safetensors(folder / kWeights)),
        has_one_alpha_(has_one_alpha),
        is_transposed_(is_transposed),
        is_swapped_(swaps_experts(folder, is_transposed)) {}

  Adapter read(const io::Path& folder, const std::vector<Spec>& specs, const Reporter& reporter) {
    Adapter adapter{folder, settings_.alpha(), {}, {folder / kSettings, folder / kWeights}};
    for (const Spec& spec : specs) {
      if (spec.parameter.empty() || spec.parameter.ends_with("bias") || spec.shape.size() < 2)
        continue;
      const std::string module = spec.parameter.substr(0, spec.parameter.rfind('.'));
      const std::optional<Lora> lora =
          spec.role == Role::kExperts ? on_experts(spec, module) : on_matrix(spec, module);
      if (lora) adapter.loras.emplace(spec.name, *lora);
      // PEFT saves an adapted embedding or head too, in case the vocabulary was resized.
      const std::string copy = kPrefix + module + ".base_layer.weight";
      if (lora && inventory_.has(copy)) {
        inventory_.take(copy, spec.shape);
        reporter.warn(copy + " is taken to be the model's own weight, and left out");
      }
    }
    inventory_.check_used("is not a LoRA factor that can apply to this model");
    if (adapter.loras.empty()) fail((folder / kWeights).native(), "has no tensors");
    return adapter;
  }

 private:
  /// The factors as PEFT stores them: A [E rank, K] is expert-major, and B [N, rank E] rank-major.
  struct Stored {
    View a;
    View b;
    int64_t rank;
  };

  /// What goes into B, and the scale that is left.
  [[nodiscard]] std::pair<float, double> scaling(const std::string& target, int64_t rank) const {
    const double own = settings_.scale(target, rank);
    const double left = has_one_alpha_ ? settings_.alpha() / static_cast<double>(rank) : own;
    return {static_cast<float>(own / left), left};
  }

  Stored take(const std::string& a, const std::string& b, int64_t experts, int64_t outputs,
              int64_t inputs) {
    const io::Stored& first = inventory_.take(a);
    const int64_t rank = std::max<int64_t>(1, first.shape.empty() ? 0 : first.shape[0] / experts);
    return {inventory_.values(a, {experts * rank, inputs}),
            inventory_.values(b, {outputs, rank * experts}), rank};
  }

  std::optional<Lora> on_matrix(const Spec& spec, const std::string& module) {
    const auto [outputs, inputs] = std::pair(spec.shape[0], spec.shape[1]);
    const bool is_table = spec.name == "token_embd.weight";
    const std::string stem = kPrefix + module + (is_table ? ".lora_embedding_" : ".lora_");
    const std::string suffix = is_table ? "" : ".weight";
    if (!inventory_.has(stem + "A" + suffix)) return std::nullopt;
    const auto [a, b, rank] = take(stem + "A" + suffix, stem + "B" + suffix, 1,
                                   is_table ? inputs : outputs, is_table ? outputs : inputs);
    // A router is adapted as a parameter, and so known by the parameter's name.
    const bool is_router = spec.name.ends_with("ffn_gate_inp.weight");
    const auto [fold, scale] = scaling(is_router ? spec.parameter : module, rank);
    if (is_table) {  // whose update is the transpose of B A
      return Lora{factors_.view(b, {rank, inputs}, {0, 1, rank}),
                  factors_.view(a, {outputs, rank}, {0, 1, outputs}, 0, fold), scale};
    }
    return Lora{factors_.view(a, {rank, inputs}, {0, inputs, 1}),
                factors_.view(b, {outputs, rank}, {0, rank, 1}, 0, fold), scale};
  }

  std::optional<Lora> on_experts(const Spec& spec, const std::string& module) {
    const int64_t experts = spec.shape[0];
    const int64_t own = spec.shape[1];
    const int64_t outputs = spec.part == Part::kWhole ? own : 2 * own;
    const int64_t inputs = spec.shape[2];
    const auto [rows, columns] =
        is_swapped_ ? std::pair(inputs, outputs) : std::pair(outputs, inputs);

    // The keys do not name the parameter. With two, gate_up's are nested; alone, its shapes tell.
    std::string stem = kPrefix + module;
    const bool has_both = inventory_.has(stem + ".base_layer.lora_A.weight");
    if (has_both && spec.part != Part::kWhole) stem += ".base_layer";
    const std::string a_name = stem + ".lora_A.weight";
    const std::string b_name = stem + ".lora_B.weight";
    if (!has_both && !(has_side(a_name, 1, columns) && has_side(b_name, 0, rows)))
      return std::nullopt;
    const auto [a, b, rank] = take(a_name, b_name, experts, rows, columns);

    // Steps from one expert, rank, and input or output to the next.
    struct Steps {
      int64_t expert, rank, side;
    };
    const Steps in_a{rank * columns, columns, 1};
    const Steps in_b{1, experts, rank * experts};
    const auto [of_inputs, of_outputs] =
        is_swapped_ ? std::pair(in_b, in_a) : std::pair(in_a, in_b);
    const bool alternates = is_transposed_ && spec.part != Part::kWhole;
    const int64_t up_row = alternates ? 1 : own;
    const int64_t first = spec.part == Part::kUp ? up_row : 0;
    const auto [fold, scale] = scaling(spec.parameter, rank);
    return Lora{
        factors_.view(is_swapped_ ? b : a, {experts, rank, inputs},
                      {of_inputs.expert, of_inputs.rank, of_inputs.side}),
        factors_.view(is_swapped_ ? a : b, {experts, own, rank},
                      {of_outputs.expert, of_outputs.side * (alternates ? 2 : 1), of_outputs.rank},
                      first * of_outputs.side, fold),
        scale};
  }

  [[nodiscard]] bool has_side(const std::string& name, size_t axis, int64_t size) const {
    const auto found = inventory_.all().find(name);
    return found != inventory_.all().end() && found->second.shape.size() == 2 &&
           found->second.shape[axis] == size;
  }

  Settings settings_;
  Inventory inventory_;
  bool has_one_alpha_;
  bool is_transposed_;
  bool is_swapped_;
  Factors factors_;
};

Reader open_adapter(const io::Path& folder, bool is_transposed, bool has_one_alpha) {
  if (!is_adapter(folder)) fail(folder.native(), "is not a folder with ", kSettings);
  if (!exists(folder / kWeights))
    fail(folder.native(), "has no ", kWeights, "; pickled adapters are never read");
  return {folder, is_transposed, has_one_alpha};
}

}  // namespace

bool is_adapter(const io::Path& folder) { return exists(folder / kSettings); }

bool swaps_experts(const io::Path& folder, bool is_transposed) {
  const Json stated = io::member(io::read_json(folder / kSettings), "peft_version");
  std::array<int, 3> version{0, 17, 0};
  if (!stated.is_null()) {
    std::istringstream text(io::to_text((folder / kSettings).native(), "peft_version", stated));
    for (int& part : version) (text >> part).ignore();
  }
  constexpr std::array kTurn{0, 19, 0};
  return is_transposed ? version == kTurn : version <= kTurn;
}

io::Path base_of(const io::Path& folder) {
  const Json base = io::member(io::read_json(folder / kSettings), "base_model_name_or_path");
  if (!base.is_string() || !std::filesystem::exists(base.get<std::string>())) {
    fail((folder / kSettings).native(), "its model is ", io::brief(base),
         ", which is not on this machine; name its folder or GGUF with --base");
  }
  return base.get<std::string>();
}

Adapter read_adapter(const io::Path& folder, const Model& base, const Reporter& reporter) {
  return open_adapter(folder, base.family->is_transposed, true)
      .read(folder, base.family->describe(*base.config), reporter);
}

Adapter read_adapter(const io::Path& folder, const std::vector<Spec>& specs, bool is_transposed,
                     const Reporter& reporter) {
  return open_adapter(folder, is_transposed, false).read(folder, specs, reporter);
}

}  // namespace mxfour::convert
