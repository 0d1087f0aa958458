#include "cuda/plan/dense.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace mxfour::cuda {

Items Items::of(const DenseProblem& problem, const DenseLaunch& launch) {
  const int rows = launch.strips * geometry_of(launch.format).rows;
  const int first = ceil_div(problem.parts[0].weight.rows, rows);
  const int tiles = first + ceil_div(problem.parts[1].weight.rows, rows);
  const int padded = round_up(tiles, launch.pairs ? 2 : 1);  // the last part gains an empty tile
  return {tiles == first ? padded : first, padded, ceil_div(problem.tokens, launch.octets * kOctet),
          problem.groups};
}

DenseLaunch sized(DenseLaunch launch, const Card& card, const DenseProblem& problem) {
  const int ring =
      launch.stages * geometry_of(launch.format).stage_bytes(launch.strips, launch.octets);
  const auto items = static_cast<int>(Items::of(problem, launch).count());
  launch.blocks = items * launch.splits;
  if (launch.strips == 1) {
    launch.shared_bytes = launch.segments * ring;
    return launch;
  }
  // A split item's sums take the ring's place.
  const int sums = launch.splits == 1 ? 0
                                      : launch.segments / launch.splits * launch.strips *
                                            launch.octets * kOctetSumsBytes;
  launch.shared_bytes = tile_fixed_bytes(launch.strips, launch.octets) + std::max(ring, sums);
  if (launch.splits == 1 && launch.strips == 8)  // one block fills an SM, and then stays on it
    launch.blocks = std::min(items, card.multiprocessors / 2 * 2);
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
  return sized({problem.format, 1, 4, 1, 4}, card, problem);
}

}  // namespace mxfour::cuda
