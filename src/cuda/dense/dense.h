// The dense projections' kernels, and what they are launched with.
#pragma once

#include "cuda/plan/dense.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {

struct DenseParameters {
  DenseProblem problem;
  Items items;
  int segments;
  int bounds[kMaxSegments + 1];  // of the segments, in chunks
  bool is_aligned;               // every four outputs make a vector
  bool prefetches;               // the previous kernel may still be running

  static DenseParameters of(const DenseProblem& problem, const DenseLaunch& launch, bool overlaps);

  [[nodiscard]] MXFOUR_INLINE int chunks() const { return bounds[segments]; }
};

/// A warp for each segment of each strip, with a pipeline of its own. From SM80 on.
void launch_strips(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem);

/// A block, or a cluster, for each tile, fed by Hopper's copy engine.
void launch_tiles(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem);

inline int64_t dense_workspace_bytes(int64_t /*rows*/, int64_t /*columns*/) { return 0; }
void dense(const DenseProblem& problem, Device device, const Context& context);
void transpose(const TransposeProblem& problem, Device device, const Context& context);

/// Calls visit<kChoice>() for the choice that equals `value`, and returns whether there is one.
template <auto... kChoices, class Value, class Visit>
bool dispatch(Value value, const Visit& visit) {
  return ((value == kChoices && visit.template operator()<kChoices>()) || ...);
}

}  // namespace mxfour::cuda
