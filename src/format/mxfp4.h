// MXFP4 as checkpoints store it: blocks of 32 E2M1 codes, low nibble first, under one E8M0 scale.
#pragma once

#include <span>

#include "format/bits.h"
#include "mxfour/quantize.h"

namespace mxfour::mxfp4 {

constexpr int kBlock = 32;
constexpr int kBlockBytes = 16;

/// The largest scale byte under which every code fits BF16.
constexpr int kMaxSafeScale = 252;

/// A row-major matrix.
template <class Byte>
struct View {
  Byte* codes;
  Byte* scales;
  int64_t rows;
  int64_t blocks;  // in a row
};

/// Writes the codes of finite `values` and returns their scale byte.
uint8_t encode_block(std::span<const float, kBlock> values, ScaleRule rule, uint8_t* codes);

void decode_block(const uint8_t* codes, uint8_t scale, std::span<float, kBlock> values);

/// The largest magnitude among a block's codes, before scaling.
float largest_code(const uint8_t* codes);

}  // namespace mxfour::mxfp4
