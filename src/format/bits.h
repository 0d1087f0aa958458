// Integer helpers that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MXFOUR_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that a copy compiled for AVX-512 can never be linked into portable code.
#define MXFOUR_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define MXFOUR_PRAGMA(text) _Pragma(#text)
#define MXFOUR_UNROLL(count) MXFOUR_PRAGMA(unroll count)
#else
#define MXFOUR_UNROLL(count)
#endif

namespace mxfour {

MXFOUR_INLINE uint32_t to_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

MXFOUR_INLINE float from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// 2^exponent, for exponents from -126 to 127.
MXFOUR_INLINE float power_of_two(int exponent) {
  return from_bits(static_cast<uint32_t>(exponent + 127) << 23);
}

MXFOUR_INLINE float quiet_nan() { return from_bits(0x7FC00000); }

/// Greater for a higher score, and then for a lower index. NaN beats every number. Never 0.
MXFOUR_INLINE uint64_t ranking(float score, int index) {
  const uint32_t bits = to_bits(score);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  const uint32_t order = is_nan ? ~0U : score < 0 ? ~bits : bits | 0x80000000;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(index);
}

MXFOUR_INLINE int ranked_index(uint64_t key) {
  return static_cast<int>(~static_cast<uint32_t>(key));
}

/// SplitMix64's output for this counter.
MXFOUR_INLINE uint64_t scramble(uint64_t value) {
  value = (value + 1) * 0x9E3779B97F4A7C15;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

/// Rounds a magnitude to nearest, ties to even, in a format with `kMantissaBits` whose smallest
/// normal number is 2^kMinExponent. The format has no largest value: callers saturate.
template <int kMantissaBits, int kMinExponent>
MXFOUR_INLINE float round_magnitude(float magnitude) {
  const float binade = from_bits(to_bits(magnitude) & 0x7F800000);
  const float smallest = power_of_two(kMinExponent);
  // A sum with this number has no bits below the format's last, so the addition does the rounding.
  const float large = (binade > smallest ? binade : smallest) * (1 << (23 - kMantissaBits));
  return (magnitude + large) - large;
}

template <class T>
MXFOUR_INLINE constexpr T ceil_div(T value, int64_t divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T>
MXFOUR_INLINE constexpr T round_up(T value, int64_t multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

}  // namespace mxfour
