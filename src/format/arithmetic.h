// Each recipe's arithmetic between the two products, shared by the CPU and CUDA kernels.
// The library is compiled without contraction, so these give the same bits wherever they inline.
#pragma once

#include <cmath>

#include "format/bf16.h"
#include "mxfour/recipe.h"

namespace mxfour {

MXFOUR_INLINE constexpr bool is_deepseek(Recipe recipe) {
  return recipe != Recipe::kGptOss && recipe != Recipe::kSilu;
}

/// The block of the quantisation before each product, or 0 for none.
MXFOUR_INLINE constexpr int qdq_block(Recipe recipe) {
  return recipe == Recipe::kDeepSeekV4 ? 128 : recipe == Recipe::kDeepSeekV41 ? 32 : 0;
}

/// Whether the routing weight scales the activation rather than the expert's output.
MXFOUR_INLINE constexpr bool weighs_activation(Recipe recipe) { return is_deepseek(recipe); }

/// Whether a product rounds to BF16 before its bias is added, as well as after.
MXFOUR_INLINE constexpr bool rounds_before_bias(Recipe recipe) { return recipe == Recipe::kGptOss; }

MXFOUR_INLINE float add_bias(float sum, float bias, bool round_first) {
  return (round_first ? round_bf16(sum) : sum) + bias;
}

/// e^x within two units of the last place, in a form that the host's compiler vectorises. It is 0
/// below -87.7 and infinite above 88.4.
MXFOUR_INLINE float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the last bits
  x = x < -88.0F ? -88.0F : x;
  x = x > 88.7F ? 88.7F : x;
  const float shifted = x * 1.442695041F + kRounder;
  const float whole = shifted - kRounder;
  const float rest = (x - whole * 0.693359375F) + whole * 2.12194440e-4F;
  float series = 1.0F / 5040;
  series = ((series * rest + 1.0F / 720) * rest + 1.0F / 120) * rest + 1.0F / 24;
  series = (((series * rest + 1.0F / 6) * rest + 0.5F) * rest + 1) * rest + 1;
  return series * from_bits(to_bits(shifted) << 23);
}

MXFOUR_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.442695041F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
#else
  return 1 / (1 + exponential(-x));
#endif
}

/// min(value, limit), but NaN stays NaN.
MXFOUR_INLINE float at_most(float value, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value > limit ? limit : value;
#endif
}

MXFOUR_INLINE float within(float value, float limit) {
  return -at_most(-at_most(value, limit), limit);
}

constexpr float kGptOssAlpha = 1.702F;

/// The activation of BF16-valued `gate` and `up`, before its last rounding.
/// `limit` is infinite for a recipe without a clamp.
MXFOUR_INLINE float activate(Recipe recipe, float gate, float up, float limit, float weight) {
  gate = at_most(gate, limit);
  up = within(up, limit);
  if (recipe == Recipe::kGptOss) {
    const float glu = round_bf16(gate * round_bf16(sigmoid(round_bf16(kGptOssAlpha * gate))));
    return glu * round_bf16(up + 1);
  }
  const float value = gate * sigmoid(gate) * up;
  return weighs_activation(recipe) ? weight * value : value;
}

/// The unweighted activation and its derivatives, with every rounding taken as the identity.
struct Slopes {
  float value;
  float gate;
  float up;
};

MXFOUR_INLINE Slopes differentiate(Recipe recipe, float gate, float up, float limit) {
  const bool gpt_oss = recipe == Recipe::kGptOss;
  const float g = at_most(gate, limit);
  const float u = within(up, limit) + (gpt_oss ? 1.F : 0.F);
  const float z = g * (gpt_oss ? kGptOssAlpha : 1.F);
  const float s = sigmoid(z);
  return {.value = g * s * u,
          .gate = gate > limit ? 0 : u * s * fmaf(z, 1 - s, 1),
          .up = fabsf(up) > limit ? 0 : g * s};
}

}  // namespace mxfour
