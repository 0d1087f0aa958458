// The checks that both directions of DeepSeek-V4's attention share.
#pragma once

#include "ops/arguments.h"

namespace mxfour {

constexpr std::string_view kSparse = "sparse attention";

sparse::Layout checked_layout(const SparseShape& shape, int ratio);

sparse::Problem checked(const Arguments& arguments, const SparseAttention& layer,
                        const SparseSizes& sizes, const SparseRows& rows);

}  // namespace mxfour
