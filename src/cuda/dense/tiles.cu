// The tile kernel: one warp streams both operands into a ring, and a warp for each strip
// multiplies.
//
// An item's segments are either all summed by one block, one after another, or shared among the
// blocks of a cluster, which then read each other's sums.
#include "core/fail.h"
#include "cuda/dense/consumer.cuh"
#include "cuda/dense/producer.cuh"

namespace mxfour::cuda {
namespace {

/// Registers change hands by whole warp groups, so beside two of those the producer has idle peers.
constexpr int threads_for(int strips) { return strips == 8 ? 384 : 32 * (strips + 1); }
constexpr int residents_for(int strips, int octets) {
  return strips == 8 ? 1 : octets <= kFewOctets ? 3 : 2;
}

template <DenseFormat kFormat, int kStrips, int kOctets>
__global__ void __launch_bounds__(threads_for(kStrips), residents_for(kStrips, kOctets))
    tile_kernel(const __grid_constant__ TileParameters p) {
  constexpr int kStageBytes = geometry_of(kFormat, kOctets).stage_bytes(kStrips);
  extern __shared__ __align__(1024) char memory[];
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp == kStrips && ptx::is_elected()) {
    if (kFormat != DenseFormat::kCompressed) ptx::prefetch_map(&p.weights[0]);
    ptx::prefetch_map(&p.x);
  }
  const uint32_t base = ptx::uniform(ptx::shared_address(memory));
  const bool pairs = kOctets > kFewOctets && p.pairs;
  const Ring ring(base, base + kBarrierBytes, p.stages, kStageBytes);
  ring.init<ptx::BulkCopier>(pairs ? 2 * kStrips : kStrips);
  if (pairs) ptx::sync_cluster();

  if (warp >= kStrips) {
    if constexpr (kStrips == 8) ptx::give_up_registers<24>();
    if (warp == kStrips) TileProducer<kFormat, kStrips, kOctets>{p, ring}.produce();
  } else {
    if constexpr (kStrips == 8) ptx::claim_registers<240>();
    TileConsumer<kFormat, kStrips, kOctets>{p, ring, warp,
                                            reinterpret_cast<float*>(memory + kBarrierBytes),
                                            base + kBarrierBytes + p.stages * kStageBytes}
        .consume();
  }
}

TileParameters parameters_of(const Stream& stream, const DenseLaunch& launch,
                             const DenseProblem& problem) {
  const Geometry shape = geometry_of(launch.format, launch.octets);
  TileParameters p{
      .stages = launch.stages,
      .splits = launch.splits,
      .own_segments = launch.segments / launch.splits,
      .pairs = launch.pairs,
      .stores_boxes = launch.stores_boxes,
      .dense = DenseParameters::of(problem, launch, stream.overlaps()),
      .x = TensorMap::of(problem.x, {2, problem.columns, problem.tokens, problem.groups},
                         launch.pairs ? shape.tokens / 2 : shape.tokens),
      .weights = {},
      .outs = {}};
  for (int i = 0; i < 2 && problem.parts[i].weight.rows > 0; ++i) {
    const auto& [values, rows, scales, compressed] = problem.parts[i].weight;
    if (shape.panels > 0) {
      p.weights[i] =
          TensorMap::of(values, {element_bytes(launch.format), problem.columns, rows, problem.groups},
                        launch.strips * shape.rows);
    }
    if (launch.stores_boxes) {
      p.outs[i] = TensorMap::of(problem.parts[i].out, {2, rows, problem.tokens, problem.groups},
                                shape.tokens);
    }
  }
  return p;
}

}  // namespace

void launch_tiles(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem) {
  using enum DenseFormat;
  const bool found = dispatch<kBf16, kF32, kFp8, kCompressed>(
      launch.format, [&]<auto kFormat> {
        return dispatch<2, 4, 8>(launch.strips, [&]<int kStrips> {
          return dispatch<1, 2, 3, 4, 8, 16, 20, 24>(launch.octets, [&]<int kOctets> {
            constexpr bool kExists =
            kOctets <= kFewOctets
                ? kStrips == 4 || (kStrips == 2 && kFormat == kF32)
                : kFormat != kCompressed && kStrips > 2 &&
                      (kOctets <= 16 || (kStrips == 8 && kFormat == kBf16));
        if constexpr (kExists) {
              stream.launch(tile_kernel<kFormat, kStrips, kOctets>,
                            {.x = launch.blocks,
                             .threads = threads_for(kStrips),
                             .shared_bytes = launch.shared_bytes,
                             .cluster = launch.pairs ? 2 : launch.splits},
                            parameters_of(stream, launch, problem));
            }
            return kExists;
          });
        });
      });
  if (!found) fail("linear", "the planned kernel does not exist");
}

}  // namespace mxfour::cuda
