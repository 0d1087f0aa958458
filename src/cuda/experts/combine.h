// From slots back to tokens.
#pragma once

#include "cuda/experts/schedule.h"

namespace mxfour::cuda {

template <class Part>
struct Combine {
  Slots slots;
  Rows<Part> parts;  // a row a slot
  bool weighted;
  int columns;
  Rows<Bf16> out;             // a row a token
  Rows<const Bf16> addend{};  // likewise, or null
};

/// Sums each token's local slots in FP32, by ascending expert. An invalid id makes the row NaN.
template <class Part>
void combine(const Stream& stream, const Combine<Part>& parameters);

struct FillSlots {
  Slots slots;
  Rows<float> out;  // a row a slot
  int columns;
};

/// Writes the rows of the slots that no local expert has written.
void fill_slots(const Stream& stream, const FillSlots& parameters);

}  // namespace mxfour::cuda
