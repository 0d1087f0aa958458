// Folds a low-rank update into a weight, and measures what rounding leaves of it.
#pragma once

#include <mutex>

#include "convert/adapter.h"

namespace mxfour::convert {

/// Sums over weights, of the update U that was meant and the change C that was made.
struct Tally {
  double update = 0;   // U . U
  double overlap = 0;  // C . U
  double change = 0;   // C . C
  double weights = 0;  // the old weights' squares

  /// The part of the update that the change contains.
  [[nodiscard]] double survived() const { return overlap / update; }

  /// Whether most of the update is there, in less noise than its own size.
  [[nodiscard]] bool is_kept() const { return update == 0 || (survived() >= 0.5 && noise() <= 1); }

  Tally& operator+=(const Tally& other);

  /// The rest of the change, and the update itself beside the weights, as ratios of L2 norms.
  [[nodiscard]] double noise() const;
  [[nodiscard]] double size() const;
};

struct Survival {
  std::mutex mutex;
  std::map<std::string, Tally> groups;  // such as "experts in MXFP4"
};

/// What merging into `type` would do, from a few rows.
Tally try_merge(const View& base, const Lora& lora, float alpha, const io::Type& type);

/// Reading it adds to `survival`, which must outlive it.
View merged(const Tensor& tensor, const Lora& lora, float alpha, const io::Type& type,
            Survival& survival);

}  // namespace mxfour::convert
