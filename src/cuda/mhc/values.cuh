// What the hyper-connections' kernels share: a thread's few values of a row, and sums over a block.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "cuda/mhc/mhc.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime.h"

namespace mxfour::cuda {

/// One access to memory.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Values {
  // BF16 values stay in pairs until they are used. Splitting them would wait for each load in turn.
  static constexpr bool kPaired = sizeof(T) == 2 && kWidth > 1;
  std::conditional_t<kPaired, uint32_t, T> items[kPaired ? kWidth / 2 : kWidth];

  static __device__ __forceinline__ Values at(const T* row, int column) {
    return *reinterpret_cast<const Values*>(row + column);
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kPaired) {
      return i % 2 == 0 ? low_bf16(items[i / 2]) : high_bf16(items[i / 2]);
    } else {
      return to_float(items[i]);
    }
  }

  __device__ __forceinline__ void add_to(float (&sums)[kWidth], float weight) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = fmaf(weight, (*this)[i], sums[i]);
  }

  __device__ __forceinline__ float dot(const Values& other, float sum) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum = fmaf((*this)[i], other[i], sum);
    return sum;
  }

  static __device__ __forceinline__ void store(T* row, int column, const float (&sums)[kWidth]) {
    Values rounded;
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < kWidth; i += 2) rounded.items[i / 2] = pack_bf16(sums[i], sums[i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) assign(rounded.items[i], sums[i]);
    }
    *reinterpret_cast<Values*>(row + column) = rounded;
  }
};

struct Place {
  int row;
  int column;
};

/// Neighbouring blocks work along a row, so that they read neighbouring memory.
template <int kThreads, int kWidth>
__device__ __forceinline__ Place place_of_thread(int columns) {
  const int across = ceil_div(columns, kThreads * kWidth);
  const int block = blockIdx.x;
  return {block / across, (block % across * kThreads + static_cast<int>(threadIdx.x)) * kWidth};
}

/// The same in every lane, and in a fixed order.
__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// Calls visit<T, width, streams>(), with a width of 16 bytes where the rows allow it, and with the
/// number of streams if that is the tuned 4, or else 0.
template <class Visit>
void with_layout(const Streams& streams, std::initializer_list<const void*> rows,
                 const Visit& visit) {
  uintptr_t bits = 0;
  for (const void* row : rows) bits |= reinterpret_cast<uintptr_t>(row);
  streams.with_type([&]<class T>(T) {
    constexpr int kWidth = 16 / sizeof(T);
    if (bits % 16 != 0 || streams.hidden % kWidth != 0) {
      visit.template operator()<T, 1, 0>();
    } else if (streams.count == 4) {
      visit.template operator()<T, kWidth, 4>();
    } else {
      visit.template operator()<T, kWidth, 0>();
    }
  });
}

}  // namespace mxfour::cuda
