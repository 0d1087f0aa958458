// ggml's blocks of 32 values.
#pragma once

#include <cmath>

#include "format/f16.h"
#include "format/mxfp4.h"

namespace mxfour::ggml {

constexpr int kBlock = 32;
constexpr int kMxfp4Bytes = 17;  // the scale, then bytes that hold codes j and j + 16
constexpr int kQ8Bytes = 34;     // an F16 step, then 32 signed multiples of it

using Bytes = uint8_t __attribute__((vector_size(16)));

/// From a checkpoint's block, whose bytes hold codes 2j and 2j + 1.
inline void pack_mxfp4(const uint8_t* codes, uint8_t scale, uint8_t* block) {
  Bytes pairs;
  memcpy(&pairs, codes, sizeof pairs);
  const Bytes even = pairs & 15;
  const Bytes odd = pairs >> 4;
  const Bytes low =
      __builtin_shufflevector(even, odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const Bytes high = __builtin_shufflevector(even, odd, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13,
                                             29, 14, 30, 15, 31);
  const Bytes halves = low | high << 4;
  block[0] = scale;
  memcpy(block + 1, &halves, sizeof halves);
}

/// The way back. Returns the scale.
inline uint8_t unpack_mxfp4(const uint8_t* block, uint8_t* codes) {
  for (size_t j = 0; j < mxfp4::kBlockBytes / 2; ++j) {
    const uint8_t even = block[1 + 2 * j];
    const uint8_t odd = block[2 + 2 * j];
    codes[j] = (even & 15) | odd << 4;
    codes[j + 8] = even >> 4 | (odd & 0xF0);
  }
  return block[0];
}

/// False if a value is not finite, or the step overflows F16.
inline bool encode_q8(const float* values, uint8_t* block) {
  uint32_t largest = 0;
  for (int i = 0; i < kBlock; ++i) {
    const uint32_t magnitude = to_bits(values[i]) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  const float step = from_bits(largest) / 127;
  const uint16_t stored = f16::encode(step);
  if (stored >= f16::kInfinity) return false;
  memcpy(block, &stored, sizeof stored);
  const float inverse = step >= power_of_two(-126) ? 1 / step : 0;
  for (int i = 0; i < kBlock; ++i) {  // halves round away from zero
    const float scaled = values[i] * inverse;
    const auto whole = static_cast<int>(scaled);
    block[2 + i] = whole + static_cast<int>(2 * (scaled - whole));
  }
  return true;
}

inline void decode_q8(const uint8_t* block, float* values) {
  const float step = f16::decode(block[0] | block[1] << 8);
  for (int i = 0; i < kBlock; ++i) values[i] = step * static_cast<int8_t>(block[2 + i]);
}

}  // namespace mxfour::ggml
