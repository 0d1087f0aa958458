// ggml's quantised types that are only ever read. Each function decodes one block.
#pragma once

#include "format/f16.h"

namespace mxfour::ggml {

constexpr int kSuperBlock = 256;  // of the K types

inline float half_at(const uint8_t* bytes) { return f16::decode(bytes[0] | bytes[1] << 8); }

/// Code `i` of `kBits`. Each `kRun` bytes hold that many codes in their lowest bits, the next as
/// many above those, and so on.
template <int kBits, int kRun>
int code_at(const uint8_t* bytes, int i) {
  constexpr int kInRun = 8 / kBits * kRun;
  return bytes[i / kInRun * kRun + i % kRun] >> (i % kInRun / kRun * kBits) & ((1 << kBits) - 1);
}

/// Q4_0 to Q5_1: a step, perhaps a least value, perhaps the fifth bits, and the low four.
template <int kBits, bool kHasLeast>
void decode_small(const uint8_t* block, float* values) {
  const uint8_t* fifth = block + (kHasLeast ? 4 : 2);
  const uint8_t* low = fifth + (kBits == 5 ? 4 : 0);
  const float step = half_at(block);
  for (int i = 0; i < 32; ++i) {
    const int code = code_at<4, 16>(low, i) | (kBits == 5 ? code_at<1, 1>(fifth, i) << 4 : 0);
    values[i] = kHasLeast ? step * code + half_at(block + 2) : step * (code - (1 << (kBits - 1)));
  }
}

/// Sixteen scales and minima of four bits each, the codes, and a step for either.
inline void decode_q2_k(const uint8_t* block, float* values) {
  const float step = half_at(block + 80);
  const float least = half_at(block + 82);
  for (int i = 0; i < kSuperBlock; ++i) {
    const int both = block[i / 16];
    values[i] = step * (both & 15) * code_at<2, 32>(block + 16, i) - least * (both >> 4);
  }
}

/// The third bits, the low two, sixteen scales of six bits, and their step.
inline void decode_q3_k(const uint8_t* block, float* values) {
  const float step = half_at(block + 108);
  for (int i = 0; i < kSuperBlock; ++i) {
    const int scale = code_at<4, 8>(block + 96, i / 16) | code_at<2, 4>(block + 104, i / 16) << 4;
    const int code = code_at<2, 32>(block + 32, i) | code_at<1, 32>(block, i) << 2;
    values[i] = step * (scale - 32) * (code - 4);
  }
}

/// Q4_K and Q5_K: two steps, eight scales and minima of six bits, any fifth bits, and the low four.
template <int kBits>
void decode_k(const uint8_t* block, float* values) {
  const uint8_t* packed = block + 4;
  const auto six_bits = [&](int group, int kind) {
    const int own = packed[4 * kind + group % 4];
    return group < 4 ? own & 63 : (packed[4 + group] >> 4 * kind & 15) | own >> 6 << 4;
  };
  const uint8_t* low = block + (kBits == 5 ? 48 : 16);
  for (int group = 0; group < 8; ++group) {
    const float step = half_at(block) * six_bits(group, 0);
    const float least = half_at(block + 2) * six_bits(group, 1);
    for (int i = 32 * group; i < 32 * (group + 1); ++i) {
      const int high = kBits == 5 ? code_at<1, 32>(block + 16, i) : 0;
      values[i] = step * (code_at<4, 32>(low, i) | high << 4) - least;
    }
  }
}

/// The low four bits, the high two, sixteen signed scales, and their step.
inline void decode_q6_k(const uint8_t* block, float* values) {
  const float step = half_at(block + 208);
  for (int i = 0; i < kSuperBlock; ++i) {
    const int code = code_at<4, 64>(block, i) | code_at<2, 32>(block + 128, i) << 4;
    values[i] = step * static_cast<int8_t>(block[192 + i / 16]) * (code - 32);
  }
}

/// An F32 step, and signed multiples of it.
inline void decode_q8_k(const uint8_t* block, float* values) {
  float step = 0;
  memcpy(&step, block, sizeof step);
  for (int i = 0; i < kSuperBlock; ++i) values[i] = step * static_cast<int8_t>(block[4 + i]);
}

}  // namespace mxfour::ggml
