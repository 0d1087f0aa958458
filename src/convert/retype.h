// From one type of values to another.
#pragma once

#include "convert/view.h"

namespace mxfour::convert {

bool can_decode(const io::Type& type);

/// Rounds to nearest; MXFP4 takes the scale with the least error. Reading refuses a value that the
/// type cannot hold.
View converted(const View& view, const io::Type& type);

/// Any window, whole blocks or not.
Buffer<float> decode(const View& view, Window window);

/// `count` is whole blocks. `label` is for errors.
void widen(const std::string& label, const io::Type& type, const uint8_t* bytes, int64_t count,
           float* values);
void narrow(const std::string& label, const io::Type& type, const float* values, int64_t count,
            uint8_t* bytes);

bool are_finite(const float* values, int64_t count);

/// I32 or I64 from integers that must lie in [0, end).
View indices(const View& view, int64_t end, const io::Type& type = io::kI32);

}  // namespace mxfour::convert
