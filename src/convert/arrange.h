// The same values in other places. Nothing is rounded: views of mixed types join as F32.
#pragma once

#include "convert/view.h"

namespace mxfour::convert {

/// The last two axes. Columns can be rearranged only in types without blocks.
enum class Axis { kRows, kColumns };

/// Part of each matrix's rows, or of a vector.
View sliced(const View& view, int64_t first, int64_t count);

/// The even (0) or odd (1) rows or columns.
View every_other(const View& view, Axis axis, int side);

/// Undoes every_other().
View interleaved(const View& even, const View& odd, Axis axis);

/// Vectors or matrices of one shape, along a new first axis.
View stacked(std::vector<View> parts);

/// Undoes stacked(), for matrices.
std::vector<View> matrices_of(const View& view);

/// Two stacks of matrices, with each of the second below its like in the first.
View joined(const View& first, const View& second);

/// In each run of `length` rows, or of a vector's values, the two halves take turns.
View halves_alternating(const View& view, int64_t length);

View transposed(const View& view);

}  // namespace mxfour::convert
