#include "cuda/plan/dense.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace mxfour::cuda {

bool is_aligned(const Grid3& grid, int bytes) {
  return (reinterpret_cast<intptr_t>(grid.data) | grid.row_stride | grid.group_stride) % bytes == 0;
}

Items Items::of(const DenseProblem& problem, const DenseLaunch& launch) {
  const int rows = launch.strips * geometry_of(launch.format, launch.octets).rows;
  const int first = ceil_div(problem.parts[0].weight.rows, rows);
  const int tiles = first + ceil_div(problem.parts[1].weight.rows, rows);
  return {first, tiles, ceil_div(problem.tokens, launch.octets * kOctet), problem.groups};
}

DenseLaunch sized(DenseLaunch launch, const Card& card, const DenseProblem& problem) {
  const Geometry shape = geometry_of(launch.format, launch.octets);
  const int ring = launch.stages * shape.stage_bytes(launch.strips);
  launch.clusters = static_cast<int>(Items::of(problem, launch).count());
  if (launch.strips == 1) {
    launch.shared_bytes = launch.segments * ring;
    return launch;
  }
  const auto takes_boxes = [](const DensePart& part) {
    return !part.out_is_f32 && part.addend.data == nullptr && is_aligned(part.out, 16) &&
           part.weight.rows % 8 == 0;
  };
  const bool is_few = launch.octets <= kFewOctets;
  const int parts = is_few || launch.splits > 1 ? launch.segments : 1;
  const int inbox = launch.strips * ceil_div(launch.octets, launch.splits) * parts * kPartBytes;
  launch.stores_boxes = !is_few && launch.format != DenseFormat::kF32 && launch.splits == 1 &&
                        takes_boxes(problem.parts[0]) && takes_boxes(problem.parts[1]);
  launch.shared_bytes = kBarrierBytes;
  if (launch.stores_boxes) {
    launch.shared_bytes += ring + shape.boxes_bytes(launch.strips);
    if (launch.strips == 8) launch.clusters = std::min(launch.clusters, card.multiprocessors);
  } else {  // a large inbox takes the ring's place
    launch.shared_bytes += is_few ? launch.teams * ring + inbox : std::max(ring, inbox);
  }
  return launch;
}

DenseLaunch plan_dense(const Card& card, const DenseProblem& problem) {
  int f[8] = {};
  if (const char* e = getenv("FORCE"))
    sscanf(e, "%d %d %d %d %d %d %d %d", f, f + 1, f + 2, f + 3, f + 4, f + 5, f+6, f+7);
  if (f[0])
    return sized(
        {f[6] ? DenseFormat::kCompressed : problem.format, f[0], f[1], f[2], f[3], f[4], f[0] > 1 && f[1] <= 4 ? f[2] / f[4] : 1},
        card, problem);
  return sized({problem.parts[0].weight.compressed ? DenseFormat::kCompressed : problem.format, 1, 4, 1, 2}, card, problem);
}

}  // namespace mxfour::cuda
