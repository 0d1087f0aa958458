#include "convert/adapter_settings.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.h"
#include "io/pattern.h"

namespace mxfour::convert {
namespace {

using io::Json;

constexpr size_t kMaxPatterns = 8192;

/// These scale the update, or the tensors show their effect, or they have none after training.
constexpr std::string_view kHonoured[] = {"alpha_pattern",
                                          "auto_mapping",
                                          "base_model_name_or_path",
                                          "ensure_weight_tying",
                                          "eva_config",
                                          "exclude_modules",
                                          "inference_mode",
                                          "layers_pattern",
                                          "layers_to_transform",
                                          "lora_alpha",
                                          "lora_dropout",
                                          "megatron_core",
                                          "modules_to_save",
                                          "peft_version",
                                          "qalora_group_size",
                                          "r",
                                          "rank_pattern",
                                          "revision",
                                          "runtime_config",
                                          "target_modules",
                                          "target_parameters",
                                          "task_type"};

/// Other initialisations change the model's own weights, or the update's form.
const Json& choices() {
  static const Json kChoices{
      {"peft_type", Json::array({"LORA"})},
      {"bias", {"none", "all", "lora_only"}},
      {"use_rslora", {true, false}},
      {"init_lora_weights", {true, false, "gaussian", "eva", "orthogonal", "nora"}}};
  return kChoices;
}

}  // namespace

AdapterSettings::AdapterSettings(const io::Path& folder) {
  const io::Path path = folder / kAdapterSettings;
  config_ = {path, io::read_json(path, [&](auto keys, const Json& value) {
               // In the file's order, since the first that matches counts.
               if (keys.size() != 2 || keys[0] != "alpha_pattern") return false;
               if (alphas_.size() == kMaxPatterns)
                 fail(path.native(), "has more than the limit of ", kMaxPatterns, " patterns");
               alphas_.emplace_back(keys[1], value);
               return true;
             })};
}

void AdapterSettings::check_options(std::span<const std::string> implements) const {
  if (config_["peft_type"] != "LORA")
    fail(config_.where, "peft_type is ", io::brief(config_["peft_type"]), ", and must be LORA");
  for (const auto& entry : config_.json.items()) {
    const std::string& name = entry.key();
    const Json& value = entry.value();
    if (value.empty() ||
        std::ranges::count(kHonoured, name) + std::ranges::count(implements, name) > 0)
      continue;
    if (const Json& known = io::member(choices(), name); !known.is_null()) {
      if (std::find(known.begin(), known.end(), value) == known.end())
        fail(config_.where, name, " is ", io::brief(value), ", and must be one of ", known.dump());
    } else if (value != false) {
      fail(config_.where, name, " is set, so the adapter may not be a plain low-rank update");
    }
  }
}

double AdapterSettings::scale(const std::string& target, int64_t rank) const {
  const auto own = std::ranges::find_if(alphas_, [&](const auto& entry) {
    return io::ends_in_pattern(config_.where, target, entry.first);
  });
  if (own != alphas_.end())
    std::ignore = config_.positive("alpha_pattern's " + own->first, own->second);
  const double value = own != alphas_.end() ? own->second : config_["lora_alpha"];
  return value / (config_["use_rslora"] == true ? std::sqrt(rank) : static_cast<double>(rank));
}

bool AdapterSettings::swaps_experts(bool is_transposed) const {
  std::array<int, 3> version{0, 17, 0};
  if (const Json& stated = config_["peft_version"]; !stated.is_null()) {
    std::istringstream text(io::to_text(config_.where, "peft_version", stated));
    for (int& part : version) (text >> part).ignore();
  }
  constexpr std::array kTurn{0, 19, 0};
  return is_transposed ? version == kTurn : version <= kTurn;
}

}  // namespace mxfour::convert
