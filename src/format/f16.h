// IEEE half precision. Conversions round to nearest, ties to even.
#pragma once

#include "format/bits.h"

namespace mxfour::f16 {

constexpr uint16_t kInfinity = 0x7C00;

MXFOUR_INLINE float decode(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFU;
  const uint32_t bits = magnitude >= kInfinity
                            ? 0x7F800000 | magnitude << 13
                            : to_bits(from_bits(magnitude << 13) * power_of_two(112));
  return from_bits(bits | (half & 0x8000U) << 16);
}

/// Magnitudes from 65520 up become infinite.
MXFOUR_INLINE uint16_t encode(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000;
  const uint32_t bits = to_bits(value) & 0x7FFFFFFF;
  if (bits > 0x7F800000) return sign | 0x7E00;
  if (from_bits(bits) >= 65520) return sign | kInfinity;
  return sign | to_bits(round_magnitude<10, -14>(from_bits(bits)) * power_of_two(-112)) >> 13;
}

}  // namespace mxfour::f16
