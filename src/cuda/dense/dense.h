// The dense projections' kernels, and what they are launched with.
#pragma once

#include "cuda/plan/dense.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {

inline int segment_length(int columns, int segments) {
  return ceil_div(ceil_div(columns, kSegmentUnit) << 8, segments);
}

/// What is needed first comes first: each line of 64 bytes is a cache miss.
struct DenseParameters {
  Items items;
  int segments;
  int segment_length;  // in 256ths of kSegmentUnit, rounded up
  int chunks;          // of kSegmentUnit, in a row
  bool has_vectors;    // the outputs are BF16, and every four make one
  bool prefetches;     // the previous kernel may still be running
  bool runs_ahead;     // and does not write the weights
  DenseProblem problem;

  static DenseParameters of(const DenseProblem& problem, const DenseLaunch& launch,
                            const Stream& stream);

  /// Where a segment begins, in chunks of this depth.
  [[nodiscard]] MXFOUR_INLINE int start_of(int segment, int depth) const {
    return (segment * segment_length >> 8) * (kSegmentUnit / depth);
  }
};

/// A warp for each segment of each strip, with a pipeline of its own. From SM80 on.
void launch_strips(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem);

/// A block, or a cluster, for each tile, fed by Hopper's copy engine.
void launch_tiles(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem);

inline int64_t dense_workspace_bytes(int64_t /*rows*/, int64_t /*columns*/) { return 0; }
inline bool reads_transposed(const std::string& kernels) { return kernels == "sm90"; }
void dense(const DenseProblem& problem, Device device, const Context& context);
void transpose(const TransposeProblem& problem, Device device, const Context& context);

/// Calls visit<kChoice>() for the choice that equals `value`, and returns whether there is one.
template <auto... kChoices, class Value, class Visit>
bool dispatch(Value value, const Visit& visit) {
  return ((value == kChoices && visit.template operator()<kChoices>()) || ...);
}

}  // namespace mxfour::cuda
