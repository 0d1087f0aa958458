// DeepSeek-V4's attention.
#pragma once

#include "core/sparse/problem.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {

void sparse_store(const sparse::Problem& problem, Device device, const Context& context);
void sparse_choose(const sparse::Choice& choice, Device device, const Context& context);

/// Many blocks for a token, blocks of 16 heads, and blocks of 64 with wgmma. All give the same
/// bits.
void launch_sparse_split(const Stream& stream, const sparse::Problem& problem);
void launch_sparse_mma(const Stream& stream, const sparse::Problem& problem);
void launch_sparse_sm90(const Stream& stream, const sparse::Problem& problem);

inline void sparse_attend(const sparse::Problem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  if (p.scores != nullptr) return launch_sparse_split(stream, p);
  const bool is_few =
      int64_t{p.sizes.tokens} * p.shape.heads <= 16L * stream.card().multiprocessors;
  (stream.card().sm90 && !is_few ? launch_sparse_sm90 : launch_sparse_mma)(stream, p);
}

}  // namespace mxfour::cuda
