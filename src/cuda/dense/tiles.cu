// The tile kernel: a warp streams both operands into a ring, and a warp for each strip multiplies.
//
// With few tokens, every segment of an item has such a team to itself, in one block or across a
// cluster. With many, a block sums all segments one after another, or a cluster shares them out.
#include <algorithm>

#include "core/fail.h"
#include "cuda/dense/consumer.cuh"
#include "cuda/dense/producer.cuh"

namespace mxfour::cuda {
namespace {

/// Registers change hands by whole warp groups, so beside two of those the producer has idle peers.
constexpr int team_threads(int strips) { return strips == 8 ? 384 : 32 * (strips + 1); }

/// Asks L2 for the first lines of a team's weights: one for each of its consumer threads.
template <DenseFormat kFormat, int kStrips>
__device__ __forceinline__ void start_early(const HeadStart& head, uint32_t tile, int chunk) {
  constexpr int kRows = kStrips * geometry_of(kFormat, 1).rows;
  const uint32_t thread = threadIdx.x % (32 * kStrips);
  if constexpr (kFormat == DenseFormat::kCompressed) {
    const uint32_t at = chunk * kStrips * compressed::kPairBytes + thread * 128;
    if (at < head.row_bytes)
      ptx::prefetch_line(head.weights + uint64_t{tile} * head.row_bytes + at);
  } else {
    const uint32_t at = (chunk * element_bytes(kFormat) + thread % (32 * kStrips / kRows)) * 128;
    const uint32_t row = min(tile * kRows + thread / (32 * kStrips / kRows), head.last_row);
    if (at < head.row_bytes)
      ptx::prefetch_line(head.weights + uint64_t{row} * head.row_stride + at);
  }
}

template <DenseFormat kFormat, int kStrips, int kOctets>
__global__ void __launch_bounds__(team_threads(kStrips) * (kOctets <= kFewOctets ? kMaxTeams : 1),
                                  kOctets <= kFewOctets ? 2 : 1)
    tile_kernel(const __grid_constant__ TileParameters p) {
  constexpr int kStageBytes = geometry_of(kFormat, kOctets).stage_bytes(kStrips);
  constexpr bool kIsFew = kOctets <= kFewOctets;
  extern __shared__ __align__(1024) char memory[];

  // All teams' consumers come first, and then their producers.
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int teams = kIsFew ? p.teams : 1;
  const int consumers = teams * kStrips;
  const int team = !kIsFew ? 0 : warp < consumers ? warp / kStrips : warp - consumers;
  const bool produces = warp == consumers + team;
  const Share share(p, team);
  if (warp < consumers) {
    start_early<kFormat, kStrips>(p.head, blockIdx.y,
                                  share.first_segment * p.head.segment_length >> 8);
  }
  if (blockIdx.z > 0 && share.first_item >= p.dense.items.count()) return;

  const uint32_t base = ptx::uniform(ptx::shared_address(memory));
  const uint32_t inbox_barriers = base + offsetof(TileBarriers, inbox);
  if (warp == 0 && ptx::is_elected()) {
    if (kFormat != DenseFormat::kCompressed) ptx::prefetch_map(&p.weights[0]);
    ptx::prefetch_map(&p.x);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      ptx::Barrier{inbox_barriers + strip * 8}.init(teams);
  }
  const auto ring_at = [&](int index) {
    return base + kBarrierBytes + index * p.stages * kStageBytes;
  };
  const Ring ring(base + team * sizeof(TileBarriers::OfRing), ring_at(team), p.stages, kStageBytes);
  ring.init<ptx::BulkCopier, kIsFew ? kMaxStages : kMaxTileStages>(produces, kStrips);
  if (kIsFew && p.splits > 1) ptx::arrive_in_cluster();

  if (warp >= consumers) {
    if constexpr (kStrips == 8) ptx::give_up_registers<24>();
    if (produces) TileProducer<kFormat, kStrips, kOctets>{p, ring}.produce(share);
  } else {
    if constexpr (kStrips == 8) ptx::claim_registers<240>();
    const uint32_t room =
        ring_at(kIsFew || (kStrips == 8 && p.way_out == WayOut::kBoxes) ? teams : 0);
    TileConsumer<kFormat, kStrips, kOctets>{p, ring, team, warp % kStrips, inbox_barriers, room}
        .consume(share);
  }
}

HeadStart head_start(const Card& card, const DenseLaunch& launch, const DenseParameters& dense) {
  const DenseMatrix& weight = dense.problem.parts[0].weight;
  const int tile_rows = launch.strips * geometry_of(launch.format, 1).rows;
  const int groups = dense.problem.groups;
  const bool is_one_matrix =
      launch.format != DenseFormat::kTransposed && launch.format != DenseFormat::kTurned &&
      dense.items.tiles == dense.items.first_tiles && weight.values.row_stride <= UINT32_MAX &&
      (groups == 1 || (weight.rows % tile_rows == 0 &&
                       weight.values.group_stride == weight.rows * weight.values.row_stride));
  // With more blocks than SMs, some are always waiting for memory while others set up.
  if (!is_one_matrix || dense.items.batches > 1 || launch.clusters > card.multiprocessors)
    return {};
  if (launch.format == DenseFormat::kCompressed) {
    return {reinterpret_cast<const char*>(weight.compressed), 0,
            static_cast<uint32_t>(compressed::pair_offset(0, dense.chunks, 0)), 0,
            dense.segment_length};
  }
  return {weight.values.data, static_cast<uint32_t>(weight.values.row_stride),
          static_cast<uint32_t>(dense.problem.columns * element_bytes(launch.format)),
          static_cast<uint32_t>(groups * weight.rows - 1), dense.segment_length};
}

TileParameters parameters_of(const Stream& stream, const DenseLaunch& launch,
                             const DenseProblem& given) {
  const Geometry shape = geometry_of(launch.format, launch.octets);
  const DenseParameters dense = DenseParameters::of(given, launch, stream);
  const DenseProblem& problem = dense.problem;  // perhaps turned
  const bool is_turned = launch.format == DenseFormat::kTurned;
  const int readers = is_turned ? dense.items.tiles : dense.items.batches;  // of each weight
  TileParameters p{
      .head = head_start(stream.card(), launch, dense),
      .teams = launch.teams,
      .own_segments = launch.segments / launch.splits / launch.teams,
      .stages = launch.stages,
      .splits = launch.splits,
      .slots = ceil_div(exchanged_octets(launch.format, launch.octets), launch.splits),
      .way_out = launch.way_out,
      .keep = readers <= Items::kFewBatches ? ptx::Keep::kBriefly : ptx::Keep::kUsual,
      .dense = dense,
      .x = TensorMap::of(problem.x, {2, problem.columns, problem.tokens, problem.groups},
                         {.rows = shape.tokens, .reads_on = is_turned}),
      .weights = {},
      .outs = {}};
  for (int i = 0; i < 2 && problem.parts[i].weight.rows > 0; ++i) {
    const auto& [values, rows, scales, compressed] = problem.parts[i].weight;
    if (launch.format == DenseFormat::kTransposed) {
      p.weights[i] =
          TensorMap::of(values, {2, rows, problem.columns, problem.groups}, {shape.depth});
    } else if (shape.panels > 0) {
      p.weights[i] = TensorMap::of(
          values, {element_bytes(launch.format), problem.columns, rows, problem.groups},
          {launch.strips * shape.rows, shape.row_bytes});
    }
    if (launch.way_out == WayOut::kBoxes) {
      p.outs[i] = TensorMap::of(problem.parts[i].out, {2, rows, problem.tokens, problem.groups},
                                {shape.tokens});
    }
  }
  return p;
}

}  // namespace

void launch_tiles(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem) {
  const Stream::Grid grid{.x = launch.splits,
                          .y = std::min(launch.clusters, kGridSide),
                          .z = ceil_div(launch.clusters, kGridSide),
                          .threads = team_threads(launch.strips) * launch.teams,
                          .shared_bytes = launch.shared_bytes,
                          .cluster = launch.splits,
                          .may_overlap = launch.may_overlap};
  const auto in_format = [&]<DenseFormat kFormat>() {
    return dispatch<4, 8>(launch.strips, [&]<int kStrips>() {
      return dispatch<1, 2, 3, 4, 8, 10, 12, 16, 20, 24, kWideOctets>(
          launch.octets, [&]<int kOctets>() {
            constexpr bool kExists = has_tile_kernel(kFormat, kStrips, kOctets);
            if constexpr (kExists) {
              stream.launch(tile_kernel<kFormat, kStrips, kOctets>, grid,
                            parameters_of(stream, launch, problem));
            }
            return kExists;
          });
    });
  };
  using enum DenseFormat;
  if (!dispatch<kBf16, kF32, kFp8, kCompressed, kTransposed, kTurned>(launch.format, in_format))
    fail("linear", "the planned kernel does not exist");
}

}  // namespace mxfour::cuda
