// For kernels that walk along rows: a thread's few values, and its place.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "core/row_problems.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/reduce.cuh"
#include "cuda/runtime.h"

namespace mxfour::cuda {

/// One access to memory, or two of 16 bytes.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Values {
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

  template <class Other>
  __device__ __forceinline__ float dot(const Other& other, float sum) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum = fmaf((*this)[i], other[i], sum);
    return sum;
  }

  static __device__ __forceinline__ Values of(const float (&sums)[kWidth]) {
    Values rounded;
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < kWidth; i += 2) rounded.items[i / 2] = pack_bf16(sums[i], sums[i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) assign(rounded.items[i], sums[i]);
    }
    return rounded;
  }

  __device__ __forceinline__ void store(T* row, int column) const {
    *reinterpret_cast<Values*>(row + column) = *this;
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

constexpr int kMaxRowThreads = 384;

/// The threads of a block that has one row. The order of its sums follows from this.
inline int row_threads(int columns, int width) {
  const int rounds = ceil_div(columns, kMaxRowThreads * width);
  return round_up(ceil_div(columns, rounds * width), 32);
}

template <int kWidth, class Visit>
__device__ __forceinline__ void for_own_columns(int columns, const Visit& visit) {
#pragma unroll 2
  for (int column = threadIdx.x * kWidth; column < columns; column += blockDim.x * kWidth)
    visit(column);
}

template <int kWidth>
__device__ __forceinline__ Values<float, kWidth> gains_at(const Gain& gain, int column) {
  if (gain.data != nullptr && !gain.is_bf16)
    return Values<float, kWidth>::at(static_cast<const float*>(gain.data), column);
  using Narrow = Values<Bf16, kWidth>;
  const Narrow narrow =
      gain.is_bf16 ? Narrow::at(static_cast<const Bf16*>(gain.data), column) : Narrow{};
  Values<float, kWidth> gains;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) gains.items[i] = gain.is_bf16 ? narrow[i] : 1;
  return gains;
}

/// values + scale * branch, rounded after both.
template <class T, int kWidth>
__device__ __forceinline__ Values<T, kWidth> with_branch(const Values<T, kWidth>& values,
                                                         const Values<T, kWidth>& branch,
                                                         float scale) {
  float sums[kWidth] = {};
  branch.add_to(sums, scale);
  const auto scaled = Values<T, kWidth>::of(sums);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sums[i] = values[i] + scaled[i];
  return Values<T, kWidth>::of(sums);
}

template <class T, int kWidth>
__device__ __forceinline__ Values<T, kWidth> normalised(const Values<T, kWidth>& values,
                                                        float factor, const Gain& gain,
                                                        const Values<float, kWidth>& gains) {
  float scaled[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) scaled[i] = gain.apply(gains[i], values[i] * factor);
  return Values<T, kWidth>::of(scaled);
}

/// Ends a block's RMSNorm of `x`, given the squares of each thread's own columns.
template <class T, int kWidth>
__device__ __forceinline__ void normalise(const T* x, int columns, float squares, const Gain& gain,
                                          float eps, T* out) {
  const float factor = inverse_rms(sum_over_block(squares), columns, eps);
  for_own_columns<kWidth>(columns, [&](int column) {
    normalised(Values<T, kWidth>::at(x, column), factor, gain, gains_at<kWidth>(gain, column))
        .store(out, column);
  });
}

inline bool are_aligned(std::initializer_list<const void*> rows) {
  uintptr_t bits = 0;
  for (const void* row : rows) bits |= reinterpret_cast<uintptr_t>(row);
  return bits % 16 == 0;
}

/// Calls visit<T, width>(), with a width of 16 bytes where the rows allow it.
template <class Visit>
void with_width(bool is_f32, int columns, std::initializer_list<const void*> rows,
                const Visit& visit) {
  with_type(is_f32, [&]<class T>(T) {
    constexpr int kWidth = 16 / sizeof(T);
    if (are_aligned(rows) && columns % kWidth == 0) return visit.template operator()<T, kWidth>();
    visit.template operator()<T, 1>();
  });
}

}  // namespace mxfour::cuda
