#pragma once

#include "convert/config.h"
#include "mxfour/model.h"

namespace mxfour::model {

Architecture describe(const convert::Config& config);

}  // namespace mxfour::model
