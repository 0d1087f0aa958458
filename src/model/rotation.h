#pragma once

#include "convert/config.h"
#include "mxfour/model.h"

namespace mxfour::model {

struct Turning {
  std::vector<float> frequencies;
  float amplitude = 1;
};

/// A plain, linear, YaRN or llama3 rotation, which must be of `size` among a head's values.
Turning describe_rotation(const convert::Config& config, const Architecture& architecture,
                          int size);

}  // namespace mxfour::model
