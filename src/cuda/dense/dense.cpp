#include "cuda/dense/dense.h"

namespace mxfour::cuda {
namespace {

bool holds_vectors(const Grid3& grid, int bytes) {
  return (reinterpret_cast<intptr_t>(grid.data) | grid.row_stride | grid.group_stride) % bytes == 0;
}

}  // namespace

DenseParameters DenseParameters::of(const DenseProblem& problem, const DenseLaunch& launch,
                                    bool overlaps) {
  DenseParameters p{problem, Items::of(problem, launch), launch.segments, {}, true, overlaps};
  const int chunks = ceil_div(problem.columns, geometry_of(launch.format).depth);
  for (int i = 0; i <= launch.segments; ++i) p.bounds[i] = chunks * i / launch.segments;
  for (const DensePart& part : problem.parts) {
    p.is_aligned &= part.weight.rows % 4 == 0 && holds_vectors(part.addend, 16) &&
                    holds_vectors(part.out, part.out_is_f32 ? 16 : 8);
  }
  return p;
}

void dense(const DenseProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const DenseLaunch launch = plan_dense(stream.card(), problem);
  (launch.strips == 1 ? launch_strips : launch_tiles)(stream, launch, problem);
}

}  // namespace mxfour::cuda
