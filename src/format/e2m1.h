// E2M1: a sign in bit 3 and the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
#pragma once

#include "format/bits.h"

namespace mxfour::e2m1 {

constexpr float kMax = 6;

MXFOUR_INLINE float decode(uint32_t code) {
  const uint32_t magnitude = code & 7;
  const uint32_t bits = magnitude < 2 ? magnitude * 0x3F000000 : (magnitude + 252) << 22;
  return from_bits(bits | (code & 8) << 28);
}

/// The nearest representable magnitude, ties to even, saturating.
MXFOUR_INLINE float round(float magnitude) {
  return round_magnitude<1, 0>(magnitude < kMax ? magnitude : kMax);
}

/// Keeps the sign of zero. `value` is not NaN.
MXFOUR_INLINE uint32_t encode(float value) {
  const uint32_t bits = to_bits(round(from_bits(to_bits(value) & 0x7FFFFFFF)));
  const uint32_t magnitude = bits < 0x3F800000 ? bits >> 29 : (bits >> 22) - 252;
  return magnitude | (to_bits(value) >> 28 & 8);
}

}  // namespace mxfour::e2m1
