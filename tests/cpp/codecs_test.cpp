// The number formats against their definitions, evaluated in FP64.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "format/arithmetic.h"
#include "format/bf16.h"
#include "format/e2m1.h"
#include "format/e4m3.h"
#include "format/e8m0.h"
#include "format/ggml_quants.h"

namespace mxfour {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The first `count` non-negative values of a binary floating-point format.
std::vector<double> values_of(int mantissa_bits, int bias, int count) {
  std::vector<double> values;
  for (int code = 0; code < count; ++code) {
    const int exponent = code >> mantissa_bits;
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                   : std::ldexp(1 + fraction, exponent - bias));
  }
  return values;
}

/// Checks each value, and each midpoint with the floats on either side of it, with both signs.
template <class Encode, class Decode>
void check_format(const std::vector<double>& values, uint32_t sign, Encode encode, Decode decode) {
  const auto expect = [&](float value, uint32_t code) {
    EXPECT_EQ(encode(value), code) << value;
    EXPECT_EQ(encode(-value), code | sign) << -value;
  };
  for (uint32_t code = 0; code < values.size(); ++code) {
    const auto value = static_cast<float>(values[code]);
    EXPECT_EQ(to_bits(decode(code)), to_bits(value));
    EXPECT_EQ(to_bits(decode(code | sign)), to_bits(-value));
    expect(value, code);
    if (code + 1 == values.size()) break;
    const auto middle = static_cast<float>((values[code] + values[code + 1]) / 2);
    expect(std::nextafter(middle, 0.F), code);
    expect(middle, code + code % 2);
    expect(std::nextafter(middle, kInfinity), code + 1);
  }
}

TEST(Codecs, E2m1) {
  EXPECT_EQ(values_of(1, 1, 8), (std::vector<double>{0, 0.5, 1, 1.5, 2, 3, 4, 6}));
  check_format(values_of(1, 1, 8), 8, e2m1::encode, e2m1::decode);
  EXPECT_EQ(e2m1::encode(7.5F), 7);
  EXPECT_EQ(e2m1::encode(-kInfinity), 15);
}

TEST(Codecs, E4m3) {
  EXPECT_EQ(values_of(3, 7, 127).back(), 448);
  check_format(values_of(3, 7, 127), 0x80, e4m3::encode, e4m3::decode);
  EXPECT_EQ(e4m3::encode(1e9F), 0x7E);
  EXPECT_EQ(e4m3::encode(quiet_nan()), 0x7F);
  EXPECT_TRUE(std::isnan(e4m3::decode(0x7F)) && std::isnan(e4m3::decode(0xFF)));
}

TEST(Codecs, Bf16) {
  const auto encode = [](float value) -> uint32_t { return to_bf16(value).bits; };
  check_format(values_of(7, 127, 0x7F80), 0x8000, encode, low_bf16);
  EXPECT_EQ(round_bf16(std::numeric_limits<float>::max()), kInfinity);
  EXPECT_EQ(round_bf16(-kInfinity), -kInfinity);
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(round_bf16(from_bits(nan))));
  }
}

TEST(Codecs, E8m0) {
  for (int byte = 0; byte < 255; ++byte) {
    const double value = std::ldexp(1.0, byte - 127);
    EXPECT_EQ(e8m0::decode(byte), value);
    EXPECT_EQ(e8m0::floor(static_cast<float>(value)), byte);
    EXPECT_EQ(e8m0::floor(static_cast<float>(value * 1.999)), byte);
  }
  EXPECT_TRUE(std::isnan(e8m0::decode(255)));
}

/// gguf's Python package, which checks the other K types, cannot decode this one.
TEST(Q8K, IsAnFp32StepTimesSignedBytes) {
  std::vector<uint8_t> block{0x00, 0x00, 0x40, 0xBF};  // -0.75
  for (int i = 0; i < 256; ++i) block.push_back(i);
  block.resize(292, 0xFF);  // sums, which only ggml's products read
  std::vector<float> values(256);
  ggml::decode_q8_k(block.data(), values.data());
  for (int i = 0; i < 256; ++i) ASSERT_EQ(values[i], -0.75 * (i < 128 ? i : i - 256));
}

TEST(Exponential, IsWithinTwoUnitsOfTheLastPlace) {
  for (int step = -87000; step <= 88000; ++step) {
    const float x = static_cast<float>(step) / 1000;
    ASSERT_NEAR(exponential(x) / std::exp(double{x}), 1, 0x1p-22) << x;
  }
  EXPECT_EQ(sigmoid(-INFINITY), 0);
  EXPECT_EQ(sigmoid(INFINITY), 1);
  EXPECT_TRUE(std::isnan(sigmoid(NAN)));
}

}  // namespace
}  // namespace mxfour
