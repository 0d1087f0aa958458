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
  const int padded = round_up(tiles, launch.pairs ? 2 : 1);  // the last part gains an empty tile
  return {tiles == first ? padded : first, padded, ceil_div(problem.tokens, launch.octets * kOctet),
          problem.groups};
}

DenseLaunch sized(DenseLaunch launch, const Card& card, const DenseProblem& problem) {
  const Geometry shape = geometry_of(launch.format, launch.octets);
  const int ring = launch.stages * shape.stage_bytes(launch.strips);
  const auto items = static_cast<int>(Items::of(problem, launch).count());
  launch.blocks = items * launch.splits;
  if (launch.strips == 1) {
    launch.shared_bytes = launch.segments * ring;
    return launch;
  }
  const auto takes_boxes = [](const DensePart& part) {
    return !part.out_is_f32 && part.addend.data == nullptr && is_aligned(part.out, 16) &&
           part.weight.rows % 8 == 0;
  };
  launch.stores_boxes = launch.octets > kFewOctets && launch.format != DenseFormat::kF32 &&
                        launch.splits == 1 && takes_boxes(problem.parts[0]) &&
                        takes_boxes(problem.parts[1]);
  if (!launch.stores_boxes) {  // then the sums take the ring's place
    const int kept = launch.splits == 1 ? 1 : launch.segments / launch.splits;
    launch.shared_bytes = kBarrierBytes + std::max(ring, kept * shape.sums_bytes(launch.strips));
  } else if (launch.strips == 8 && items > card.multiprocessors) {
    launch.blocks = card.multiprocessors / 2 * 2;
    launch.shared_bytes = kBarrierBytes + ring + shape.boxes_bytes(launch.strips);
  } else {
    launch.shared_bytes = kBarrierBytes + ring + shape.boxes_bytes(launch.strips);
  }
  return launch;
}

DenseLaunch plan_dense(const Card& card, const DenseProblem& problem) {
  int f[7] = {};
  if (const char* e = getenv("FORCE"))
    sscanf(e, "%d %d %d %d %d %d %d", f, f + 1, f + 2, f + 3, f + 4, f + 5, f + 6);
  if (f[0])
    return sized(
        {f[6] ? DenseFormat::kCompressed : problem.format, f[0], f[1], f[2], f[3], f[4], f[5] != 0},
        card, problem);
  return sized({problem.parts[0].weight.compressed ? DenseFormat::kCompressed : problem.format, 1, 4, 1, 2}, card, problem);
}

}  // namespace mxfour::cuda
