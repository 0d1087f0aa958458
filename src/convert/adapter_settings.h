// A PEFT adapter's adapter_config.json.
#pragma once

#include "convert/config.h"

namespace mxfour::convert {

constexpr auto kAdapterSettings = "adapter_config.json";
constexpr auto kAdapterWeights = "adapter_model.safetensors";

class AdapterSettings {
 public:
  explicit AdapterSettings(const io::Path& folder);

  /// Refuses by name every option that is set, unless a plain low-rank update honours it or the
  /// caller `implements` it. So one that a later PEFT adds cannot be merged wrongly.
  void check_options(std::span<const std::string> implements = {}) const;

  [[nodiscard]] float alpha() const { return config_.positive("lora_alpha"); }

  /// What PEFT multiplies B A by.
  [[nodiscard]] double scale(const std::string& target, int64_t rank) const;

  /// Some releases of PEFT took an expert's inputs for its outputs, which a square one hides.
  [[nodiscard]] bool swaps_experts(bool is_transposed) const;

  /// The model's path or Hub id, or null.
  [[nodiscard]] const io::Json& base() const { return config_["base_model_name_or_path"]; }

 private:
  std::vector<std::pair<std::string, io::Json>> alphas_;
  Config config_;
};

}  // namespace mxfour::convert
