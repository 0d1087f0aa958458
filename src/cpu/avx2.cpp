#include <immintrin.h>

#include "cpu/int8_product.h"
#include "cpu/products.h"

namespace mxfour::cpu {
namespace {

__m256i twice(const uint8_t* bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
}

struct Avx2 {
  using Element = float;
  using Operand = __m256;
  using Sums = __m256;
  static constexpr int kSteps = 4;
  static constexpr int kRegisters = 16;
  static constexpr int kBytesAhead = 1024;
  static constexpr int kRows = 2;
  static constexpr int kTokens = 4;
  static constexpr int kPanelsFrom = 5;

  static constexpr int column(int i) { return i / 16 * 16 + i % 4 * 4 + i / 8 % 2 * 2 + i / 4 % 2; }

  /// Looks up both bytes of all 32 BF16 values at once. The compiler shares that among the steps.
  static Operand decode(const Tables& tables, const uint8_t* codes, uint8_t scale, int step) {
    const __m256i shifts = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
    const __m256i nibbles = _mm256_srlv_epi32(twice(codes), shifts) & _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(twice(tables.bf16_bytes[scale][0]), nibbles);
    const __m256i high = _mm256_shuffle_epi8(twice(tables.bf16_bytes[scale][1]), nibbles);
    const __m256i pairs =
        step < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
    return _mm256_castsi256_ps(step % 2 == 0 ? _mm256_slli_epi32(pairs, 16)
                                             : pairs & _mm256_set1_epi32(~0xFFFF));
  }

  static Operand load(const float* x) { return _mm256_loadu_ps(x); }
  static Operand widen(const Bf16* x) {
    const __m256i places = _mm256_setr_epi32(0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                                             0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF);
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(twice(reinterpret_cast<const uint8_t*>(x)), places));
  }

  static Operand broadcast(float x) { return _mm256_set1_ps(x); }
  static void store(float* to, Sums sums) { _mm256_storeu_ps(to, sums); }
  static Sums dot(Sums sums, Operand a, Operand b) { return _mm256_fmadd_ps(a, b, sums); }

  static float total(Sums sums) {
    const __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
  }

  static void four_totals(const float (&sums)[4][8], float* out) {
    const auto two = [](const float* first, const float* second) {
      const __m128 a = _mm_loadu_ps(first) + _mm_loadu_ps(first + 4);
      const __m128 b = _mm_loadu_ps(second) + _mm_loadu_ps(second + 4);
      return _mm_movelh_ps(a, b) + _mm_movehl_ps(b, a);
    };
    _mm_storeu_ps(out, _mm_hadd_ps(two(sums[0], sums[1]), two(sums[2], sums[3])));
  }
};

}  // namespace

constinit const Kernels kAvx2 = make_kernels<Avx2>("avx2");
constinit const Kernels kAvx2Int8 = [] {
  Kernels kernels = make_kernels<Avx2>("avx2-int8", Int8Product<Avx2>::multiply);
  kernels.operand_bytes = Int8Product<Avx2>::kOperandBytes;
  kernels.arrange = Int8Product<Avx2>::arrange;
  return kernels;
}();

}  // namespace mxfour::cpu
