// Intel's matrix instructions. In assembly, because g++'s intrinsics take no template constant for
// a register, and do not tell the compiler which memory they read.
#pragma once

#include <cstdint>

#include "format/bits.h"

namespace mxfour::cpu::amx {

constexpr int kRows = 16;
constexpr int kRowBytes = 64;  // at most

/// The operand of ldtilecfg.
struct alignas(64) Shapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

MXFOUR_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }

/// Spares the kernel from saving 8 KiB whenever it switches threads.
MXFOUR_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
MXFOUR_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
MXFOUR_INLINE void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(stride) : "memory");
}

template <int kTile>
MXFOUR_INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(kTile), "r"(to), "r"(stride) : "memory");
}

/// sums[m][n] += a[m][k] . b[k][n] over k, where the sums are FP32 and the others pairs of BF16.
template <int kSums, int kA, int kB>
MXFOUR_INLINE void multiply() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace mxfour::cpu::amx
