// BF16: the top half of an FP32. Conversions round to nearest, ties to even.
#pragma once

#include "format/bits.h"

namespace mxfour {

struct Bf16 {
  uint16_t bits;
};

/// Two floats as BF16, `low` in the low half of the word.
MXFOUR_INLINE uint32_t pack_bf16(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](uint32_t bits) {
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return is_nan ? 0x7FFFU : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(to_bits(low)) | round(to_bits(high)) << 16;
#endif
}

MXFOUR_INLINE float low_bf16(uint32_t pair) { return from_bits(pair << 16); }
MXFOUR_INLINE float high_bf16(uint32_t pair) { return from_bits(pair & 0xFFFF0000); }

/// Two floats to 16 bits each: their nearest BF16, and the nearest BF16 to the remainder.
struct SplitPair {
  uint32_t high;
  uint32_t low;
};

MXFOUR_INLINE SplitPair split(float first, float second) {
  const uint32_t high = pack_bf16(first, second);
  return {high, pack_bf16(first - low_bf16(high), second - high_bf16(high))};
}

MXFOUR_INLINE Bf16 to_bf16(float value) { return {static_cast<uint16_t>(pack_bf16(value, 0))}; }
MXFOUR_INLINE float to_float(Bf16 value) { return low_bf16(value.bits); }
MXFOUR_INLINE float to_float(float value) { return value; }

/// The nearest BF16, as a float.
MXFOUR_INLINE float round_bf16(float value) { return from_bits(pack_bf16(0, value)); }

MXFOUR_INLINE void assign(Bf16& to, float value) { to = to_bf16(value); }
MXFOUR_INLINE void assign(float& to, float value) { to = value; }

}  // namespace mxfour
