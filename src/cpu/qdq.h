#pragma once

#include <algorithm>

#include "format/qdq.h"

namespace mxfour::cpu {

/// `out` may be `in`.
inline void qdq_row(const Bf16* in, int columns, int block, Bf16* out) {
  for (int first = 0; first < columns; first += block) {
    const int last = std::min(first + block, columns);
    uint32_t largest = 0;
    for (int i = first; i < last; ++i) largest = std::max(largest, in[i].bits & 0x7FFFU);
    const QdqScale scale(largest);
    for (int i = first; i < last; ++i) out[i] = to_bf16(scale(to_float(in[i])));
  }
}

}  // namespace mxfour::cpu
