// DeepSeek's activation quantisation: BF16 to E4M3 under a power-of-two scale, and back.
#pragma once

#include "format/bf16.h"
#include "format/e4m3.h"

namespace mxfour {

/// The scale of one block: 2^ceil(log2(max(largest, 1e-4) / 448)).
class QdqScale {
 public:
  /// `largest` is the block's greatest BF16 bit pattern without the sign. In that order an
  /// infinity or a NaN beats every number, and then the whole block becomes NaN.
  MXFOUR_INLINE explicit QdqScale(uint32_t largest) {
    // 448 is 1.75 * 2^8: adding 0x1F carries into the exponent just when the mantissa exceeds 1.75.
    const int ceiling = static_cast<int>((largest + 0x1F) >> 7) - 127 - 8;
    const int exponent = ceiling > kMinExponent ? ceiling : kMinExponent;
    scale_ = largest < 0x7F80 ? power_of_two(exponent) : quiet_nan();
    inverse_ = power_of_two(-exponent);
  }

  MXFOUR_INLINE float operator()(float value) const {
    return e4m3::round(value * inverse_) * scale_;
  }

  MXFOUR_INLINE uint32_t operator()(uint32_t pair) const {
    return pack_bf16((*this)(low_bf16(pair)), (*this)(high_bf16(pair)));
  }

  /// The two parts of that, as they are stored: E4M3, and E8M0.
  [[nodiscard]] MXFOUR_INLINE uint32_t code(float value) const {
    return e4m3::encode(value * inverse_);
  }

  [[nodiscard]] MXFOUR_INLINE uint32_t byte() const { return to_bits(scale_) >> 23 & 255; }

 private:
  static constexpr int kMinExponent = -22;  // what 1e-4 gives

  float scale_;
  float inverse_;
};

}  // namespace mxfour
