#include "cuda/plan/dense.h"

#include <algorithm>
#include <cmath>

namespace mxfour::cuda {
namespace {

constexpr int kSplits[] = {1, 2, 3, 4, 8};
constexpr int kMaxUnturnedTokens = 128;  // one tile has them all, and reads each weight once
constexpr int kMinChunks = 2;            // in a segment

// What an H200 was measured to do, in bytes and microseconds. Only their ratios matter.
constexpr double kBytesInFlight = 9e6;  // that keep memory busy; more delay the first of them
constexpr double kMemoryRate = 3.9e6;
constexpr double kCacheRate = 14.5e6;
constexpr double kBlockRate = 125e3;   // into one SM
constexpr double kClusterRate = 16e3;  // from one block to another

/// For 64 columns of an item.
double step_time(const DenseLaunch& launch) {
  const double products = 0.0025 * launch.strips * launch.octets;
  if (launch.format == DenseFormat::kF32)  // fitted
    return launch.strips == 4 ? 0.17 + 0.85 * products : 1.8 * products - 0.16;
  if (launch.octets == kWideOctets) return products;  // which hide any decoding
  return is_plain(launch.format) ? std::max(products, 0.13) : std::max(1.5 * products, 0.2);
}

/// How many blocks run at once, one to an SM. A cluster lies within one group of SMs, and the
/// groups' sizes vary, so large clusters leave some unused.
int room_for(const Card& card, int splits) {
  constexpr int kPercent[] = {0, 100, 100, 90, 85, 0, 0, 0, 60};
  return card.multiprocessors * kPercent[splits] / 100;
}

int chunks_of(const DenseProblem& problem) { return ceil_div(problem.columns, kSegmentUnit); }

/// The most blocks that can share each item, with all of them running at once.
int splits_for(const Card& card, int64_t items, int most) {
  int best = 1;
  for (const int splits : kSplits) {
    if (splits <= most && items * splits <= room_for(card, splits)) best = splits;
  }
  return best;
}

int64_t weight_bytes(const DenseProblem& problem, DenseFormat format) {
  const int64_t rows = problem.parts[0].weight.rows + problem.parts[1].weight.rows;
  const Geometry shape = geometry_of(format, 1);
  return rows * problem.groups * chunks_of(problem) * shape.strip_bytes() / shape.rows;
}

bool has_compressed(const DenseProblem& problem) {
  const auto has = [](const DensePart& part) {
    return part.weight.rows == 0 || part.weight.compressed != nullptr;
  };
  // A small weight arrives all at once, and then decoding it only takes longer.
  return has(problem.parts[0]) && has(problem.parts[1]) &&
         weight_bytes(problem, problem.format) > kBytesInFlight;
}

bool takes_boxes(const DensePart& part) {
  return !part.out_is_f32 && part.addend.data == nullptr && is_aligned(part.out, 16) &&
         part.weight.rows % 8 == 0;
}

WayOut way_out_of(const DenseProblem& problem, const DenseLaunch& launch) {
  const auto takes_floats = [](const DensePart& part) {
    return part.weight.rows == 0 || (part.out_is_f32 && part.addend.data == nullptr);
  };
  if (launch.format == DenseFormat::kTurned) return WayOut::kRows;
  if (launch.octets <= kFewOctets || launch.format == DenseFormat::kF32 || launch.splits > 1)
    return WayOut::kExchange;
  if (std::ranges::all_of(problem.parts, takes_boxes)) return WayOut::kBoxes;
  return is_plain(launch.format) && std::ranges::all_of(problem.parts, takes_floats)
             ? WayOut::kFloats
             : WayOut::kExchange;
}

DenseLaunch plan_strips(const DenseProblem& problem, DenseFormat format, int segments) {
  const int octets = ceil_div(problem.tokens, kOctet);
  DenseLaunch launch{format, 1, octets > 2 ? kFewOctets : octets, segments};
  launch.clusters = static_cast<int>(Items::of(problem, launch).count());
  launch.shared_bytes = segments * kStripStages * geometry_of(format, launch.octets).stage_bytes(1);
  return launch;
}

/// Gives a tile kernel up to `stages`, and its grid and memory.
DenseLaunch sized(const Card& card, const DenseProblem& problem, DenseLaunch launch, int stages) {
  const Geometry shape = geometry_of(launch.format, launch.octets);
  const bool is_few = launch.octets <= kFewOctets;
  launch.way_out = way_out_of(problem, launch);
  const bool stays = launch.way_out != WayOut::kExchange && launch.strips == 8;
  launch.clusters = static_cast<int>(Items::of(problem, launch).count());
  if (stays) launch.clusters = std::min(launch.clusters, card.multiprocessors);

  // Started early, blocks take whichever SMs are free first. If they need only about two thirds of
  // all, that leaves them crowded in a few groups, which share a path to memory.
  const int64_t percent = int64_t{100} * launch.clusters * launch.splits / card.multiprocessors;
  launch.may_overlap = percent <= 50 || percent >= 80;

  // The sums' way out takes the ring's place, unless the ring may still be in use.
  const int parts = is_few || launch.splits > 1 ? launch.segments : 1;
  int way_out = launch.way_out == WayOut::kBoxes ? shape.boxes_bytes(launch.strips) : 0;
  if (launch.way_out == WayOut::kExchange)
    way_out = launch.strips *
              ceil_div(exchanged_octets(launch.format, launch.octets), launch.splits) * parts *
              kPartBytes;
  const int fixed = kBarrierBytes + (is_few || stays ? way_out : 0);
  const int stage = launch.teams * shape.stage_bytes(launch.strips);
  launch.stages = std::min(stages, (card.shared_bytes - fixed) / stage);
  launch.shared_bytes = std::max(fixed + launch.stages * stage, kBarrierBytes + way_out);
  return launch;
}

/// Reading the weights is all that counts.
DenseLaunch plan_few(const Card& card, const DenseProblem& problem, DenseFormat format,
                     int segments, bool runs_ahead) {
  const Geometry shape = geometry_of(format, 1);
  const int64_t strip_bytes = int64_t{shape.strip_bytes()} * chunks_of(problem);
  if (problem.tokens <= kOctet && weight_bytes(problem, format) <= kBytesInFlight &&
      strip_bytes <= 128 << 10) {
    return plan_strips(problem, format, segments);  // which starts and ends sooner
  }
  DenseLaunch launch{format, 4, ceil_div(problem.tokens, kOctet), segments};
  const int64_t items = Items::of(problem, launch).count();
  const bool splits_fit = splits_for(card, items, segments) == segments;
  launch.teams = segments % kMaxTeams != 0 || splits_fit ? 1 : kMaxTeams;
  launch.splits = segments / launch.teams;
  if (runs_ahead && items * launch.splits <= card.multiprocessors) {
    // Whatever the ring holds has arrived by the time that the input does.
    launch = sized(card, problem, launch, kMaxStages);
    launch.may_overlap = true;
    return launch;
  }
  const double rings = std::min<double>(items * segments, 4.0 * card.multiprocessors);
  const auto stages = std::lround(kBytesInFlight / (rings * launch.strips * shape.strip_bytes()));
  launch = sized(card, problem, launch, std::clamp<int>(stages, 2, 5));
  // Blocks that start while another kernel runs would crowd onto the SMs that it leaves free.
  const auto residents = static_cast<int>(ceil_div(items * launch.splits, card.multiprocessors));
  if (residents == 1 ? launch.teams > 1 : residents <= 4) {
    launch.shared_bytes =
        std::max(launch.shared_bytes, card.shared_bytes / (residents + 1) + kBarrierBytes);
  }
  return launch;
}

double time_of(const Card& card, const DenseProblem& problem, const DenseLaunch& launch) {
  const Geometry shape = geometry_of(launch.format, launch.octets);
  const int64_t blocks = Items::of(problem, launch).count() * launch.splits;
  const int room = room_for(card, launch.splits);
  const auto waves = static_cast<double>(ceil_div(blocks, room));
  const double step_bytes = 64.0 * shape.stage_bytes(launch.strips) / shape.depth;
  const double rate = std::min(kBlockRate, kCacheRate / std::min<int64_t>(blocks, room));
  const double step = std::max(step_time(launch), step_bytes / rate);
  const double steps = problem.columns / 64.0 / launch.splits;
  const double sent = 1.0 * launch.strips * exchanged_octets(launch.format, launch.octets) *
                      kPartBytes * launch.segments * (launch.splits - 1) / launch.splits /
                      launch.splits;
  double ends = 0.3;
  if (int64_t{launch.clusters} * launch.splits == blocks)
    ends = launch.way_out == WayOut::kExchange ? 2.0 : 1.5;
  if (launch.format == DenseFormat::kTurned && waves > 1) return INFINITY;
  if (launch.format == DenseFormat::kCompressed) {  // at length, decoding costs the card its clock
    if (waves > 1) return INFINITY;
    ends += 0.5;
  }
  return std::max(waves * steps * step, weight_bytes(problem, launch.format) / kMemoryRate) +
         waves * (sent / kClusterRate) + (waves - 1) * ends + std::max(ends, 1.5);
}

/// Tries every kernel and every split that keeps `segments`, or any if that is 0.
DenseLaunch plan_many(const Card& card, const DenseProblem& problem, int segments) {
  DenseLaunch best{};
  double least = INFINITY;
  const auto consider = [&](DenseFormat format, int strips, int octets, int splits) {
    const int own = segments == 0 ? splits : segments;
    const bool divides =
        own == splits || splits == 1 || (octets < kWideOctets && own == 2 * splits);
    if (!has_tile_kernel(format, strips, octets) || !divides || splits > chunks_of(problem)) return;
    const DenseLaunch launch =
        sized(card, problem, {format, strips, octets, own, splits}, kMaxTileStages);
    // A wide tile keeps the other half of the earlier sums in its boxes.
    if (octets == kWideOctets && own != splits && launch.way_out != WayOut::kBoxes) return;
    if (const double time = time_of(card, problem, launch); time < least) {
      least = time;
      best = launch;
    }
  };
  const bool may_decode = has_compressed(problem) && problem.tokens <= kCompressedOctets * kOctet;
  for (const auto& [strips, octets] :
       {std::pair{4, 8}, {4, 16}, {8, 12}, {8, 16}, {8, 20}, {8, 24}, {8, kWideOctets}}) {
    for (const int splits : kSplits) {
      consider(problem.format, strips, octets, splits);
      if (may_decode) consider(DenseFormat::kCompressed, strips, octets, splits);
    }
  }
  if (problem.format == DenseFormat::kBf16 && problem.groups == 1 &&
      problem.tokens > kMaxUnturnedTokens && problem.parts[1].weight.rows == 0 &&
      takes_boxes(problem.parts[0])) {
    for (const auto& [strips, octets] : {std::pair{4, 10}, {4, 12}, {8, 10}})
      consider(DenseFormat::kTurned, strips, octets, 1);
  }
  return best;
}

}  // namespace

DenseProblem turned(const DenseProblem& problem) {
  DenseProblem other = problem;
  const DenseMatrix& weight = problem.parts[0].weight;
  other.x = weight.values;
  other.tokens = weight.rows;
  other.parts[0].weight = {problem.x, problem.tokens, {}, nullptr};
  return other;
}

bool is_aligned(const Grid3& grid, int bytes) {
  return (reinterpret_cast<intptr_t>(grid.data) | grid.row_stride | grid.group_stride) % bytes == 0;
}

Items Items::of(const DenseProblem& problem, const DenseLaunch& launch) {
  const int rows = launch.strips * geometry_of(launch.format, launch.octets).rows;
  if (launch.format == DenseFormat::kTurned) {
    const int tiles = ceil_div(problem.tokens, rows);
    return {tiles, tiles, ceil_div(problem.parts[0].weight.rows, int64_t{launch.octets} * kOctet),
            1};
  }
  const int first = ceil_div(problem.parts[0].weight.rows, rows);
  const int tiles = first + ceil_div(problem.parts[1].weight.rows, rows);
  return {first, tiles, ceil_div(problem.tokens, int64_t{launch.octets} * kOctet), problem.groups};
}

int segments_of(const Card& card, const DenseProblem& problem, int part) {
  const int strips = ceil_div(problem.parts[part].weight.rows, geometry_of(problem.format, 1).rows);
  const int most = std::max(1, chunks_of(problem) / kMinChunks);
  if (!card.sm90) {  // about 8 warps on each SM, as far as the widest stages allow
    const int fit = card.shared_bytes / kStripStages /
                    geometry_of(DenseFormat::kBf16, kFewOctets).stage_bytes(1);
    const auto wanted =
        ceil_div(int64_t{8} * card.multiprocessors, int64_t{strips} * problem.groups);
    return static_cast<int>(std::min<int64_t>({wanted, fit, most, kMaxSegments}));
  }
  // One block on each SM, and two teams in each block.
  const int64_t tiles = int64_t{ceil_div(strips, 4)} * problem.groups;
  const int splits = splits_for(card, tiles, most);
  const bool doubles = 2 * tiles <= 3 * int64_t{card.multiprocessors} &&
                       splits * kMaxTeams <= std::min(most, kMaxSegments);
  return doubles ? splits * kMaxTeams : splits;
}

DenseLaunch plan_dense(const Card& card, const DenseProblem& problem, bool runs_ahead) {
  const int segments = segments_of(card, problem, 0);
  const DenseFormat smallest = has_compressed(problem) ? DenseFormat::kCompressed : problem.format;
  if (!card.sm90) return plan_strips(problem, smallest, segments);
  if (problem.tokens <= kFewOctets * kOctet && problem.format != DenseFormat::kTransposed)
    return plan_few(card, problem, smallest, segments, runs_ahead);
  return plan_many(card, problem, problem.invariant ? segments : 0);
}

}  // namespace mxfour::cuda
