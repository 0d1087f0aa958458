// E4M3 without infinities: bias 7, largest value 448, and NaN where all seven low bits are set.
#pragma once

#include "format/bits.h"

namespace mxfour::e4m3 {

constexpr float kMax = 448;
constexpr uint32_t kNan = 0x7F;

MXFOUR_INLINE float decode(uint32_t code) {
  const uint32_t low = code & 0x7F;
  if (low == kNan) return quiet_nan();
  const float magnitude =
      low < 8 ? static_cast<float>(low) * 0x1p-9F : from_bits((low << 20) + (120U << 23));
  return (code & 0x80) != 0 ? -magnitude : magnitude;
}

/// The nearest representable value, ties to even. |value| is at most kMax.
MXFOUR_INLINE float round(float value) {
  const uint32_t sign = to_bits(value) & 0x80000000;
  return from_bits(to_bits(round_magnitude<3, -6>(from_bits(to_bits(value) ^ sign))) | sign);
}

/// Saturates at kMax.
MXFOUR_INLINE uint32_t encode(float value) {
  const uint32_t sign = to_bits(value) >> 24 & 0x80;
  const uint32_t bits = to_bits(value) & 0x7FFFFFFF;
  if (bits > 0x7F800000) return sign | kNan;
  const float magnitude = round(from_bits(bits) < kMax ? from_bits(bits) : kMax);
  return sign | (magnitude < 0x1p-6F ? static_cast<uint32_t>(magnitude * 0x1p9F)
                                     : (to_bits(magnitude) - (120U << 23)) >> 20);
}

}  // namespace mxfour::e4m3
