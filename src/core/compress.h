// Makes the 12-bit copy of a BF16 matrix that format/compressed.h describes.
#pragma once

#include "format/compressed.h"
#include "mxfour/context.h"

namespace mxfour::compressed {

/// False if the escapes do not fit.
bool encode(const Bf16* values, int rows, int columns, uint8_t* out, const Threads& threads);

}  // namespace mxfour::compressed
