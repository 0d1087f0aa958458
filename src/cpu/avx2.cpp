#include <immintrin.h>

#include "cpu/products.h"

namespace mxfour::cpu {
namespace {

struct Avx2 {
  using Element = float;
  using Operand = __m256;
  using Sums = __m256;
  static constexpr int kSteps = 4;
  static constexpr int kRows = 2;
  static constexpr int kTokens = 5;

  static constexpr int column(int i) { return i; }

  /// The look-up has eight entries, so the sign comes from an XOR with the whole code, whose other
  /// three bits the table has already cancelled.
  static Operand decode(const Tables& tables, const uint8_t* codes, uint8_t scale, int64_t step) {
    int32_t word = 0;
    memcpy(&word, codes + 4 * step, sizeof word);
    const __m256i code =
        _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    const __m256i table =
        _mm256_load_si256(reinterpret_cast<const __m256i*>(tables.magnitudes[scale]));
    return _mm256_castsi256_ps(
        _mm256_xor_si256(_mm256_permutevar8x32_epi32(table, code), _mm256_slli_epi32(code, 28)));
  }

  static Operand load(const float* x) { return _mm256_loadu_ps(x); }
  static Operand broadcast(float x) { return _mm256_set1_ps(x); }
  static void store(float* to, Sums sums) { _mm256_storeu_ps(to, sums); }
  static Sums dot(Sums sums, Operand a, Operand b) { return _mm256_fmadd_ps(a, b, sums); }

  static float total(Sums sums) {
    const __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
  }
};

}  // namespace

constinit const Kernels kAvx2 = make_kernels<Avx2>("avx2");

}  // namespace mxfour::cpu
