#include "model/rotation.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/fail.h"

namespace mxfour::model {
namespace {

using io::Json;

constexpr double kTurn = 2 * std::numbers::pi;

/// A setting stands with the rotation's others, or else at the top of the config.
class Settings {
 public:
  explicit Settings(const convert::Config& config) : config_(&config) {}

  [[nodiscard]] const Json& operator[](const std::string& key) const {
    return io::member(config_->rope(), key);
  }

  [[nodiscard]] double number(const std::string& key, const Json& usual = nullptr) const {
    const Json& own = (*this)[key].is_null() ? (*config_)[key] : (*this)[key];
    return config_->positive(key, own.is_null() ? usual : own);
  }

  [[nodiscard]] bool has(const std::string& key) const {
    return !(*this)[key].is_null() && (*this)[key] != 0;
  }

  [[nodiscard]] double original_context() const {
    return number("original_max_position_embeddings", (*config_)["max_position_embeddings"]);
  }

 private:
  const convert::Config* config_;
};

/// How much of a pair's frequency is divided by the factor: none if it turns often within the
/// original context, and all if it turns seldom.
using Ramp = std::function<double(int pair, double frequency)>;

Ramp yarn_ramp(const Settings& settings, int size) {
  const auto pair_with = [&](double turns) {
    return size * std::log(settings.original_context() / (turns * kTurn)) /
           (2 * std::log(settings.number("rope_theta")));
  };
  double low = pair_with(settings.has("beta_fast") ? settings.number("beta_fast") : 32);
  double high = pair_with(settings.has("beta_slow") ? settings.number("beta_slow") : 1);
  if (settings["truncate"] != false) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1.0);
  return [low, length = high == low ? 0.001 : high - low](int pair, double) {
    return (pair - low) / length;
  };
}

double yarn_amplitude(const Settings& settings, double factor) {
  if (!settings["attention_factor"].is_null()) return settings.number("attention_factor");
  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  if (!settings.has("mscale") || !settings.has("mscale_all_dim")) return gain(1);
  return gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"));
}

Ramp llama3_ramp(const Settings& settings) {
  return [low = settings.number("low_freq_factor"), high = settings.number("high_freq_factor"),
          context = settings.original_context()](int, double frequency) {
    return (high - context * frequency / kTurn) / (high - low);
  };
}

}  // namespace

Turning describe_rotation(const convert::Config& config, const Architecture& architecture,
                          int size) {
  const Settings settings(config);
  const Json& type = settings[settings["rope_type"].is_null() ? "type" : "rope_type"];
  if (const double share = 1.0 * size / architecture.head_size;
      settings.number("partial_rotary_factor", 1) != share) {
    fail(config.where, "partial_rotary_factor is not ", share);
  }
  Turning turning;
  Ramp ramp = [](int, double) { return 1; };
  double factor = 1;
  if (type == "yarn") {
    factor = settings.number("factor", architecture.context / settings.original_context());
    ramp = yarn_ramp(settings, size);
    turning.amplitude = static_cast<float>(yarn_amplitude(settings, factor));
  } else if (type == "llama3") {
    factor = settings.number("factor");
    ramp = llama3_ramp(settings);
  } else if (type == "linear") {
    factor = settings.number("factor");
  } else if (!type.is_null() && type != "default") {
    fail(config.where, "rope_type is ", io::brief(type));
  }
  for (int pair = 0; pair < size / 2; ++pair) {
    const double frequency = std::pow(settings.number("rope_theta"), -2.0 * pair / size);
    const double share = std::clamp(ramp(pair, frequency), 0.0, 1.0);
    turning.frequencies.push_back(static_cast<float>(frequency * (1 - share + share / factor)));
  }
  return turning;
}

}  // namespace mxfour::model
