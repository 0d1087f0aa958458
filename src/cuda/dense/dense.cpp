#include "cuda/dense/dense.h"

namespace mxfour::cuda {

DenseParameters DenseParameters::of(const DenseProblem& problem, const DenseLaunch& launch,
                                    const Stream& stream) {
  const auto has_vectors = [](const DensePart& part) {
    return !part.out_is_f32 && part.weight.rows % 4 == 0 && is_aligned(part.out, 8);
  };
  const int chunks = ceil_div(problem.columns, kSegmentUnit);
  return {.items = Items::of(problem, launch),
          .segments = launch.segments,
          .segment_length = cuda::segment_length(problem.columns, launch.segments),
          .chunks = chunks,
          .has_vectors = has_vectors(problem.parts[0]) && has_vectors(problem.parts[1]),
          .prefetches = stream.overlaps() && launch.may_overlap,
          .runs_ahead = stream.runs_ahead(),
          .problem = launch.format == DenseFormat::kTurned ? turned(problem) : problem};
}

void dense(const DenseProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const auto run = [&](const DenseProblem& each) {
    const DenseLaunch launch = plan_dense(stream.card(), each, stream.runs_ahead());
    (launch.strips == 1 ? launch_strips : launch_tiles)(stream, launch, each);
  };
  if (problem.parts[1].weight.rows == 0 || !problem.invariant || problem.second_rides ||
      segments_of(stream.card(), problem, 0) == segments_of(stream.card(), problem, 1)) {
    return run(problem);
  }
  for (const DensePart& part : problem.parts) {  // so that each has the bits that it has alone
    DenseProblem alone = problem;
    alone.parts[0] = part;
    alone.parts[1] = {};
    run(alone);
  }
}

}  // namespace mxfour::cuda
