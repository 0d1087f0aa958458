// A warp group's matrix instructions (sm_90a only).
#pragma once

#include <cstdint>

namespace mxfour::cuda::ptx {

/// Describes an operand in shared memory made of unswizzled 8 x 8 matrices, those along K
/// `k_stride` bytes apart and those along N `n_stride`. Adding n moves it by 16n bytes.
__device__ __forceinline__ uint64_t describe(uint32_t address, uint32_t k_stride,
                                             uint32_t n_stride = 128) {
  return uint64_t{n_stride / 16} << 32 | (k_stride / 16 << 16 | address / 16);
}

/// Describes rows of 128 bytes as the copy engine swizzles them. Adding 2 moves it 16 along K.
__device__ __forceinline__ uint64_t describe_swizzled(uint32_t address) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | (1 << 16 | (address & 0x3FFFF) / 16);
}

/// Goes between ordinary writes to registers and the wgmma that reads them.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last few commits.
template <int kPending = 0>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a register's reads and writes across this point.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) pin(registers[i / 4][i % 4]);
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Inline PTX wants every accumulator spelled out, for every width.
// clang-format off
#define MXFOUR_NAMES_1 "%5, %6, %7, %8"
#define MXFOUR_NAMES_2 MXFOUR_NAMES_1 ", %9, %10, %11, %12"
#define MXFOUR_NAMES_3 MXFOUR_NAMES_2 ", %13, %14, %15, %16"
#define MXFOUR_NAMES_4 MXFOUR_NAMES_3 ", %17, %18, %19, %20"
#define MXFOUR_NAMES_5 MXFOUR_NAMES_4 ", %21, %22, %23, %24"
#define MXFOUR_NAMES_6 MXFOUR_NAMES_5 ", %25, %26, %27, %28"
#define MXFOUR_NAMES_7 MXFOUR_NAMES_6 ", %29, %30, %31, %32"
#define MXFOUR_NAMES_8 MXFOUR_NAMES_7 ", %33, %34, %35, %36"
#define MXFOUR_NAMES_9 MXFOUR_NAMES_8 ", %37, %38, %39, %40"
#define MXFOUR_NAMES_10 MXFOUR_NAMES_9 ", %41, %42, %43, %44"
#define MXFOUR_NAMES_11 MXFOUR_NAMES_10 ", %45, %46, %47, %48"
#define MXFOUR_NAMES_12 MXFOUR_NAMES_11 ", %49, %50, %51, %52"
#define MXFOUR_NAMES_13 MXFOUR_NAMES_12 ", %53, %54, %55, %56"
#define MXFOUR_NAMES_14 MXFOUR_NAMES_13 ", %57, %58, %59, %60"
#define MXFOUR_NAMES_15 MXFOUR_NAMES_14 ", %61, %62, %63, %64"
#define MXFOUR_NAMES_16 MXFOUR_NAMES_15 ", %65, %66, %67, %68"
#define MXFOUR_NAMES_17 MXFOUR_NAMES_16 ", %69, %70, %71, %72"
#define MXFOUR_NAMES_18 MXFOUR_NAMES_17 ", %73, %74, %75, %76"
#define MXFOUR_NAMES_19 MXFOUR_NAMES_18 ", %77, %78, %79, %80"
#define MXFOUR_NAMES_20 MXFOUR_NAMES_19 ", %81, %82, %83, %84"
#define MXFOUR_NAMES_21 MXFOUR_NAMES_20 ", %85, %86, %87, %88"
#define MXFOUR_NAMES_22 MXFOUR_NAMES_21 ", %89, %90, %91, %92"
#define MXFOUR_NAMES_23 MXFOUR_NAMES_22 ", %93, %94, %95, %96"
#define MXFOUR_NAMES_24 MXFOUR_NAMES_23 ", %97, %98, %99, %100"
#define MXFOUR_NAMES_25 MXFOUR_NAMES_24 ", %101, %102, %103, %104"
#define MXFOUR_NAMES_26 MXFOUR_NAMES_25 ", %105, %106, %107, %108"
#define MXFOUR_NAMES_27 MXFOUR_NAMES_26 ", %109, %110, %111, %112"
#define MXFOUR_NAMES_28 MXFOUR_NAMES_27 ", %113, %114, %115, %116"
#define MXFOUR_NAMES_29 MXFOUR_NAMES_28 ", %117, %118, %119, %120"
#define MXFOUR_NAMES_30 MXFOUR_NAMES_29 ", %121, %122, %123, %124"
#define MXFOUR_NAMES_31 MXFOUR_NAMES_30 ", %125, %126, %127, %128"
#define MXFOUR_NAMES_32 MXFOUR_NAMES_31 ", %129, %130, %131, %132"

#define MXFOUR_OCTET(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define MXFOUR_SUMS_1 MXFOUR_OCTET(0)
#define MXFOUR_SUMS_2 MXFOUR_SUMS_1, MXFOUR_OCTET(1)
#define MXFOUR_SUMS_3 MXFOUR_SUMS_2, MXFOUR_OCTET(2)
#define MXFOUR_SUMS_4 MXFOUR_SUMS_3, MXFOUR_OCTET(3)
#define MXFOUR_SUMS_5 MXFOUR_SUMS_4, MXFOUR_OCTET(4)
#define MXFOUR_SUMS_6 MXFOUR_SUMS_5, MXFOUR_OCTET(5)
#define MXFOUR_SUMS_7 MXFOUR_SUMS_6, MXFOUR_OCTET(6)
#define MXFOUR_SUMS_8 MXFOUR_SUMS_7, MXFOUR_OCTET(7)
#define MXFOUR_SUMS_9 MXFOUR_SUMS_8, MXFOUR_OCTET(8)
#define MXFOUR_SUMS_10 MXFOUR_SUMS_9, MXFOUR_OCTET(9)
#define MXFOUR_SUMS_11 MXFOUR_SUMS_10, MXFOUR_OCTET(10)
#define MXFOUR_SUMS_12 MXFOUR_SUMS_11, MXFOUR_OCTET(11)
#define MXFOUR_SUMS_13 MXFOUR_SUMS_12, MXFOUR_OCTET(12)
#define MXFOUR_SUMS_14 MXFOUR_SUMS_13, MXFOUR_OCTET(13)
#define MXFOUR_SUMS_15 MXFOUR_SUMS_14, MXFOUR_OCTET(14)
#define MXFOUR_SUMS_16 MXFOUR_SUMS_15, MXFOUR_OCTET(15)
#define MXFOUR_SUMS_17 MXFOUR_SUMS_16, MXFOUR_OCTET(16)
#define MXFOUR_SUMS_18 MXFOUR_SUMS_17, MXFOUR_OCTET(17)
#define MXFOUR_SUMS_19 MXFOUR_SUMS_18, MXFOUR_OCTET(18)
#define MXFOUR_SUMS_20 MXFOUR_SUMS_19, MXFOUR_OCTET(19)
#define MXFOUR_SUMS_21 MXFOUR_SUMS_20, MXFOUR_OCTET(20)
#define MXFOUR_SUMS_22 MXFOUR_SUMS_21, MXFOUR_OCTET(21)
#define MXFOUR_SUMS_23 MXFOUR_SUMS_22, MXFOUR_OCTET(22)
#define MXFOUR_SUMS_24 MXFOUR_SUMS_23, MXFOUR_OCTET(23)
#define MXFOUR_SUMS_25 MXFOUR_SUMS_24, MXFOUR_OCTET(24)
#define MXFOUR_SUMS_26 MXFOUR_SUMS_25, MXFOUR_OCTET(25)
#define MXFOUR_SUMS_27 MXFOUR_SUMS_26, MXFOUR_OCTET(26)
#define MXFOUR_SUMS_28 MXFOUR_SUMS_27, MXFOUR_OCTET(27)
#define MXFOUR_SUMS_29 MXFOUR_SUMS_28, MXFOUR_OCTET(28)
#define MXFOUR_SUMS_30 MXFOUR_SUMS_29, MXFOUR_OCTET(29)
#define MXFOUR_SUMS_31 MXFOUR_SUMS_30, MXFOUR_OCTET(30)
#define MXFOUR_SUMS_32 MXFOUR_SUMS_31, MXFOUR_OCTET(31)

// `a` and `b` are listed as outputs only so that their numbers do not depend on the width.
#define MXFOUR_WGMMA(octets, n)                                                       \
  if constexpr (kOctets == octets) {                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "          \
                 "{" MXFOUR_NAMES_##octets "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"     \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b),           \
                   MXFOUR_SUMS_##octets);                                             \
  }

/// Starts d [64 x 8 kOctets] += a [64 x 16] b, BF16 into FP32. Each warp holds 16 rows of `a` and
/// `d`, exactly as for mma().
template <int kOctets, int kCapacity>
__device__ __forceinline__ void wgmma(float (&d)[kCapacity][4], uint32_t (&a)[4], uint64_t b) {
  static_assert(kOctets <= kCapacity && (kOctets <= 24 || kOctets == 32));
  MXFOUR_WGMMA(1, 8) MXFOUR_WGMMA(2, 16) MXFOUR_WGMMA(3, 24) MXFOUR_WGMMA(4, 32)
  MXFOUR_WGMMA(5, 40) MXFOUR_WGMMA(6, 48) MXFOUR_WGMMA(7, 56) MXFOUR_WGMMA(8, 64)
  MXFOUR_WGMMA(9, 72) MXFOUR_WGMMA(10, 80) MXFOUR_WGMMA(11, 88) MXFOUR_WGMMA(12, 96)
  MXFOUR_WGMMA(13, 104) MXFOUR_WGMMA(14, 112) MXFOUR_WGMMA(15, 120) MXFOUR_WGMMA(16, 128)
  MXFOUR_WGMMA(17, 136) MXFOUR_WGMMA(18, 144) MXFOUR_WGMMA(19, 152) MXFOUR_WGMMA(20, 160)
  MXFOUR_WGMMA(21, 168) MXFOUR_WGMMA(22, 176) MXFOUR_WGMMA(23, 184) MXFOUR_WGMMA(24, 192)
  MXFOUR_WGMMA(32, 256)
}

#define MXFOUR_WGMMA_SHARED_AS(octets, n, transposed)                                 \
  if constexpr (kOctets == octets) {                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "          \
                 "{" MXFOUR_NAMES_##octets "}, %3, %4, 1, 1, 1, " transposed ", 0;"   \
                 : "=r"(unused[0]), "=r"(unused[1]), "=r"(unused[2]), "+l"(a),        \
                   "+l"(b), MXFOUR_SUMS_##octets);                                    \
  }
#define MXFOUR_WGMMA_SHARED(octets, n)                                                \
  if constexpr (kTransposedA) {                                                       \
    MXFOUR_WGMMA_SHARED_AS(octets, n, "1")                                            \
  } else {                                                                            \
    MXFOUR_WGMMA_SHARED_AS(octets, n, "0")                                            \
  }

/// The same with `a` in shared memory too, where its rows may run along M.
template <int kOctets, bool kTransposedA = false>
__device__ __forceinline__ void wgmma(float (&d)[kOctets][4], uint64_t a, uint64_t b) {
  static_assert(kOctets <= 4 || kOctets == 10 || (kOctets % 4 == 0 && kOctets != 28));
  [[maybe_unused]] uint32_t unused[3];
  MXFOUR_WGMMA_SHARED(1, 8) MXFOUR_WGMMA_SHARED(2, 16) MXFOUR_WGMMA_SHARED(3, 24)
  MXFOUR_WGMMA_SHARED(4, 32) MXFOUR_WGMMA_SHARED(8, 64) MXFOUR_WGMMA_SHARED(12, 96)
  MXFOUR_WGMMA_SHARED(16, 128) MXFOUR_WGMMA_SHARED(20, 160) MXFOUR_WGMMA_SHARED(24, 192)
  MXFOUR_WGMMA_SHARED(10, 80) MXFOUR_WGMMA_SHARED(32, 256)
}

#define MXFOUR_WGMMA_AFRESH(octets, n)                                                \
  if constexpr (kOctets == octets) {                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "          \
                 "{" MXFOUR_NAMES_##octets "}, %3, %4, 0, 1, 1, 0, 0;"                \
                 : "=r"(unused[0]), "=r"(unused[1]), "=r"(unused[2]), "+l"(a),        \
                   "+l"(b), MXFOUR_SUMS_##octets);                                    \
  }

/// The same, but d = a b.
template <int kOctets>
__device__ __forceinline__ void wgmma_afresh(float (&d)[kOctets][4], uint64_t a, uint64_t b) {
  static_assert(kOctets == 8 || kOctets == 16);
  [[maybe_unused]] uint32_t unused[3];
  MXFOUR_WGMMA_AFRESH(8, 64) MXFOUR_WGMMA_AFRESH(16, 128)
}

/// d = a b with `a` in registers.
__device__ __forceinline__ void wgmma_afresh(float (&d)[8][4], uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
               "{" MXFOUR_NAMES_8 "}, {%0, %1, %2, %3}, %4, 0, 1, 1, 0;"
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), MXFOUR_SUMS_8);
}

#define MXFOUR_WGMMA_TRANSPOSED(octets, n)                                            \
  if constexpr (kOctets == octets) {                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "          \
                 "{" MXFOUR_NAMES_##octets "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 1;"     \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b),           \
                   MXFOUR_SUMS_##octets);                                             \
  }

/// d += a b with `a` in registers, where the rows of b's 8 x 8 matrices run along N.
template <int kOctets>
__device__ __forceinline__ void wgmma_transposed(float (&d)[kOctets][4], uint32_t (&a)[4],
                                                 uint64_t b) {
  static_assert(kOctets / 2 == 2 || kOctets / 2 == 4 || kOctets / 2 == 8);
  MXFOUR_WGMMA_TRANSPOSED(4, 32) MXFOUR_WGMMA_TRANSPOSED(8, 64) MXFOUR_WGMMA_TRANSPOSED(16, 128)
  MXFOUR_WGMMA_TRANSPOSED(5, 40) MXFOUR_WGMMA_TRANSPOSED(9, 72) MXFOUR_WGMMA_TRANSPOSED(17, 136)
}
// clang-format on

}  // namespace mxfour::cuda::ptx
