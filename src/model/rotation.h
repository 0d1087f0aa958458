#pragma once

#include "convert/config.h"
#include "mxfour/model.h"

namespace mxfour::model {

/// Sets the frequencies and the amplitude of a plain, linear, YaRN or llama3 rotation.
void describe_rotation(const convert::Config& config, Architecture& architecture);

}  // namespace mxfour::model
