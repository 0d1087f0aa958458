#pragma once

#include "cuda/mhc/mhc.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {

/// Calls visit<T, width, streams>(), with the number of streams if that is the tuned 4, or else 0.
template <class Visit>
void with_layout(const Streams& streams, std::initializer_list<const void*> rows,
                 const Visit& visit) {
  with_width(streams.are_f32, streams.hidden, rows, [&]<class T, int kWidth>() {
    if constexpr (kWidth > 1) {
      if (streams.count == 4) return visit.template operator()<T, kWidth, 4>();
    }
    visit.template operator()<T, kWidth, 0>();
  });
}

}  // namespace mxfour::cuda
