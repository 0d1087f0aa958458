// The compiler's own vectors, which become SSE2, NEON or scalar code.
#include "cpu/products.h"

namespace mxfour::cpu {
namespace {

struct Portable {
  using Element = float;
  using Operand = float __attribute__((vector_size(16)));
  using Sums = Operand;
  static constexpr int kSteps = 8;
  static constexpr int kRegisters = 16;
  static constexpr int kBytesAhead = 1024;
  static constexpr int kRows = 2;
  static constexpr int kTokens = 5;
  static constexpr int kPanelsFrom = 1;

  static constexpr int column(int i) { return i; }

  static Operand decode(const Tables& tables, const uint8_t* codes, uint8_t scale, int64_t step) {
    const float* values = tables.values[scale];
    const uint8_t low = codes[2 * step];
    const uint8_t high = codes[2 * step + 1];
    return Operand{values[low & 15], values[low >> 4], values[high & 15], values[high >> 4]};
  }

  static Operand load(const float* x) { return Operand{x[0], x[1], x[2], x[3]}; }
  static Operand widen(const Bf16* x) {
    return Operand{to_float(x[0]), to_float(x[1]), to_float(x[2]), to_float(x[3])};
  }

  static Operand broadcast(float x) { return Operand{x, x, x, x}; }
  static void store(float* to, Sums sums) { memcpy(to, &sums, sizeof sums); }
  static Sums dot(Sums sums, Operand a, Operand b) { return sums + a * b; }
  static float total(Sums sums) { return (sums[0] + sums[2]) + (sums[1] + sums[3]); }
};

}  // namespace

constinit const Kernels kPortable = make_kernels<Portable>("portable");

}  // namespace mxfour::cpu
