#include "format/mxfp4.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/e2m1.h"
#include "format/e8m0.h"

namespace mxfour::mxfp4 {
namespace {

using Values = std::span<const float, kBlock>;

int clamp_scale(int byte) { return std::clamp(byte, 0, kMaxSafeScale); }

float inverse_scale(int byte) { return power_of_two(e8m0::kBias - byte); }

/// In units of the scale, so that it neither overflows nor underflows.
float squared_error(Values values, int scale) {
  constexpr int kLanes = 8;  // separate sums, which the compiler can vectorise
  const float inverse = inverse_scale(scale);
  std::array<float, kLanes> sums{};
  for (int i = 0; i < kBlock; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float magnitude = std::fabs(values[i + lane]) * inverse;
      const float error = e2m1::round(magnitude) - magnitude;
      sums[lane] += error * error;
    }
  }
  float total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

int choose_scale(Values values, ScaleRule rule) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, to_bits(value) & 0x7FFFFFFF);
  const int ocp = clamp_scale(e8m0::floor(from_bits(largest)) - 2);
  if (rule == ScaleRule::kOcp) return ocp;
  if (rule == ScaleRule::kCeiling) {
    const bool saturates = from_bits(largest) * inverse_scale(ocp) > e2m1::kMax;
    return clamp_scale(saturates ? ocp + 1 : ocp);
  }
  // Only the neighbours can do better: further up the grid merely loses points, and further down
  // the largest value loses more than the other 31 can gain.
  int best = ocp;
  float least = squared_error(values, ocp);
  for (const int step : {1, -1}) {
    if (clamp_scale(ocp + step) == ocp) continue;
    const float error = squared_error(values, ocp + step) * power_of_two(2 * step);
    if (error < least) {
      least = error;
      best = ocp + step;
    }
  }
  return best;
}

}  // namespace

uint8_t encode_block(Values values, ScaleRule rule, uint8_t* codes) {
  const int scale = choose_scale(values, rule);
  const float inverse = inverse_scale(scale);
  for (size_t i = 0; i < kBlockBytes; ++i) {
    codes[i] = e2m1::encode(values[2 * i] * inverse) | e2m1::encode(values[2 * i + 1] * inverse)
                                                           << 4;
  }
  return scale;
}

void decode_block(const uint8_t* codes, uint8_t scale, std::span<float, kBlock> values) {
  const float factor = e8m0::decode(scale);
  for (size_t i = 0; i < kBlockBytes; ++i) {
    values[2 * i] = e2m1::decode(codes[i]) * factor;
    values[2 * i + 1] = e2m1::decode(codes[i] >> 4) * factor;
  }
}

float largest_code(const uint8_t* codes) {
  int largest = 0;
  for (int i = 0; i < kBlockBytes; ++i) {
    largest = std::max({largest, codes[i] & 7, codes[i] >> 4 & 7});
  }
  return e2m1::decode(largest);
}

}  // namespace mxfour::mxfp4
