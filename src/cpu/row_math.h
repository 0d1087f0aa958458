// Arithmetic on one row of BF16 or FP32. Memory bounds it, so the compiler's vectors will do.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/row_problems.h"

namespace mxfour::cpu {

template <class T>
float dot(const T* a, const T* b, int count) {
  constexpr int kLanes = 16;  // separate sums, which the compiler can vectorise
  float sums[kLanes] = {};
  const int whole = count - count % kLanes;
  for (int first = 0; first < whole; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += to_float(a[first + i]) * to_float(b[first + i]);
  }
  for (int i = whole; i < count; ++i) sums[i - whole] += to_float(a[i]) * to_float(b[i]);
  return std::accumulate(sums, sums + kLanes, 0.0F);
}

/// out = the sum of all that terms(add) passes to add(weight, row), rounded once.
template <class T, class Terms>
void combine(T* out, int count, const Terms& terms) {
  constexpr int kChunk = 512;
  for (int first = 0; first < count; first += kChunk) {
    const int own = std::min(kChunk, count - first);
    float sums[kChunk] = {};
    terms([&](float weight, const auto* row) {
      for (int i = 0; i < own; ++i) sums[i] += weight * to_float(row[first + i]);
    });
    for (int i = 0; i < own; ++i) assign(out[first + i], sums[i]);
  }
}

/// RMSNorm. `out` may be `x`.
template <class T>
void normalise(const T* x, int count, const Gain& gain, float eps, T* out) {
  const float factor = inverse_rms(dot(x, x, count), count, eps);
  for (int i = 0; i < count; ++i) assign(out[i], gain.apply(gain[i], to_float(x[i]) * factor));
}

}  // namespace mxfour::cpu
