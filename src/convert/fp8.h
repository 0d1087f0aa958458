// Matrices as FP8 again, where that changes no value.
#pragma once

#include <optional>

#include "convert/view.h"

namespace mxfour::convert {

struct Fp8Views {
  View codes;   // E4M3
  View scales;  // E8M0, for each square block
};

/// Reads the whole matrix. Each block gets the least scale at which nothing saturates.
std::optional<Fp8Views> as_exact_fp8(const View& matrix, int64_t block);

}  // namespace mxfour::convert
