// Compiled with BF16 instructions allowed; only Avx512Bf16 asks for one.
#include <immintrin.h>

#include "cpu/amx_product.h"
#include "cpu/products.h"

namespace mxfour::cpu {
namespace {

/// A block's 16 bytes in each quarter of a vector, quarter q shifted down by `nibble + q` nibbles.
__m512i spread(const uint8_t* codes, int nibble) {
  const __m512i quarters = _mm512_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12);
  const __m128i block = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
  return _mm512_srlv_epi32(_mm512_broadcast_i32x4(block),
                           _mm512_add_epi32(quarters, _mm512_set1_epi32(4 * nibble)));
}

struct Avx512 {
  using Element = float;
  using Operand = __m512;
  using Sums = __m512;
  static constexpr int kSteps = 2;
  static constexpr int kRegisters = 32;
  static constexpr int kBytesAhead = 256;  // with 1,024, a Zen 4 decodes a tenth slower
  static constexpr int kRows = 4;
  static constexpr int kTokens = 6;
  static constexpr int kPanelsFrom = kNever;

  static constexpr int column(int i) { return i % 4 * 8 + i / 4; }

  static Operand decode(const Tables& tables, const uint8_t* codes, uint8_t scale, int step) {
    return _mm512_permutexvar_ps(spread(codes, 4 * step), _mm512_load_ps(tables.values[scale]));
  }

  static Operand load(const float* x) { return _mm512_loadu_ps(x); }
  static Operand widen(const Bf16* x) {
    const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x));
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(narrow), 16));
  }

  static Operand broadcast(float x) { return _mm512_set1_ps(x); }
  static void store(float* to, Sums sums) { _mm512_storeu_ps(to, sums); }
  static Sums dot(Sums sums, Operand a, Operand b) { return _mm512_fmadd_ps(a, b, sums); }
  static float total(Sums sums) { return _mm512_reduce_add_ps(sums); }
};

/// Decoding takes a quarter of the forward tile's arithmetic, but a seventh of the backward tile's.
struct Avx512Forward : Avx512 {
  static constexpr int kPanelsFrom = 8;
};

/// Products of BF16 are exact here too, but the instruction takes subnormals as zero.
struct Avx512Bf16 : Avx512 {
  using Element = Bf16;
  using Operand = __m512i;
  static constexpr int kSteps = 1;

  static constexpr int column(int i) { return i % 8 * 4 + i / 8; }

  static Operand decode(const Tables& tables, const uint8_t* codes, uint8_t scale, int /*step*/) {
    // A 32-bit shift serves both 16-bit halves, since the look-up ignores their high bits.
    return _mm512_permutexvar_epi16(spread(codes, 0), _mm512_load_si512(tables.bf16_values[scale]));
  }

  static Operand load(const Bf16* x) { return _mm512_loadu_si512(x); }

  static Sums dot(Sums sums, Operand a, Operand b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }
};

}  // namespace

constinit const Kernels kAvx512 = make_kernels<Avx512Forward, Avx512>("avx512");
constinit const Kernels kAvx512Bf16 = make_kernels<Avx512Bf16, Avx512>("avx512bf16");
constinit const Kernels kAmx =
    make_kernels<Avx512Bf16, Avx512>("amx", AmxProduct<Avx512Bf16>::multiply);

}  // namespace mxfour::cpu
