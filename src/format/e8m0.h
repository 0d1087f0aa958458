// E8M0: byte b is 2^(b - 127), and 255 is NaN.
#pragma once

#include "format/bits.h"

namespace mxfour::e8m0 {

constexpr int kBias = 127;
constexpr int kNan = 255;

MXFOUR_INLINE float decode(uint32_t byte) {
  if (byte == kNan) return quiet_nan();
  return from_bits(byte == 0 ? 0x00400000 : byte << 23);
}

/// The byte of the largest power of two that is at most `magnitude`, or 0 if there is none.
MXFOUR_INLINE int floor(float magnitude) { return static_cast<int>(to_bits(magnitude) >> 23); }

}  // namespace mxfour::e8m0
