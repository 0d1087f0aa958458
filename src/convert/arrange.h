// The same values in other places. Nothing is rounded: views of mixed types join as F32.
#pragma once

#include "convert/view.h"

namespace mxfour::convert {

/// The last two axes. Columns can be rearranged only in types without blocks.
enum class Axis { kRows, kColumns };

/// Part of a matrix's rows, or of a vector.
View sliced(const View& view, int64_t first, int64_t count);

/// The even (0) or odd (1) rows or columns.
View every_other(const View& view, Axis axis, int side);

/// Undoes every_other().
View interleaved(const View& even, const View& odd, Axis axis);

/// Vectors or matrices of one shape, along a new first axis.
View stacked(std::vector<View> parts);

View transposed(const View& view);

}  // namespace mxfour::convert
