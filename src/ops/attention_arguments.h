#pragma once

#include "ops/arguments.h"

namespace mxfour {

/// What both of the attention's directions read, without a plan, a cache or scratch.
AttentionProblem checked(const Arguments& arguments, const Tensor& qkv, const Attention& attention,
                         const AttentionSizes& sizes, const Tensor& out);

}  // namespace mxfour
