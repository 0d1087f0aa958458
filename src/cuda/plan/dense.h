// From a dense projection's shape and a card to a launch.
//
// K is cut into segments, at multiples of 128. Each is summed from zero, 16 at a time, and the
// segments' sums are added in order. So a result depends on the number of segments and on nothing
// else that is chosen here.
#pragma once

#include "core/dense_problem.h"
#include "cuda/plan/plan.h"
#include "format/compressed.h"

namespace mxfour::cuda {

/// A strip is the outputs of one warp, and a chunk its step along K. In shared memory both operands
/// are panels: rows of 128 bytes, whose 16-byte units are swizzled by the row's last three bits.
/// Only 64 columns of FP8 make narrower rows, two of which then count as one.
struct Geometry {
  int rows;  // in a strip
  int tokens;
  int depth;      // columns in a chunk
  int panels;     // of weights in a chunk; none if they are compressed
  int row_bytes;  // in those

  [[nodiscard]] MXFOUR_INLINE constexpr int strip_bytes() const {
    return panels == 0 ? compressed::kPairBytes : rows * panels * row_bytes;
  }
  [[nodiscard]] MXFOUR_INLINE constexpr int x_panels() const { return depth / 64; }
  [[nodiscard]] MXFOUR_INLINE constexpr int x_bytes() const { return x_panels() * tokens * 128; }

  /// The tile kernel's BF16 outputs, for the copy engine.
  [[nodiscard]] MXFOUR_INLINE constexpr int boxes_bytes(int strips) const {
    return tokens * strips * rows * 2;
  }

  /// The activations, and then the weights.
  [[nodiscard]] MXFOUR_INLINE constexpr int stage_bytes(int strips) const {
    return round_up(x_bytes() + strips * strip_bytes(), strips == 1 ? 128 : 1024);
  }
};

constexpr int kSegmentUnit = 128;
constexpr int kMaxSegments = 8;
constexpr int kFewOctets = 4;
constexpr int kCompressedOctets = 8;  // beyond, decoding costs more than the bytes that it saves
constexpr int kWideOctets = 32;       // which leave registers for only half of a second sum
constexpr int kMaxTeams = 2;
constexpr int kMaxTileStages = 14;  // with many tokens
constexpr int kStripStages = 2;
constexpr int kBarrierBytes = 1024;  // before the tile kernel's stages, which keeps those aligned
constexpr int kPartBytes = 32 * 16;  // one segment's sums of one strip and octet
constexpr int kGridSide = 32768;

/// Whether the tensor cores read it as it lies.
MXFOUR_INLINE constexpr bool is_plain(DenseFormat format) {
  return format == DenseFormat::kBf16 || format == DenseFormat::kTransposed ||
         format == DenseFormat::kTurned;
}

/// FP32 has its high parts in rows 0 to 7 of the mma's operand, and its low parts in 8 to 15.
MXFOUR_INLINE constexpr Geometry geometry_of(DenseFormat format, int octets) {
  const int depth = (is_plain(format) && octets > kFewOctets) || octets == kWideOctets ? 64 : 128;
  const int bytes = depth * element_bytes(format);
  return {format == DenseFormat::kF32 ? 8 : 16, octets * kOctet, depth,
          format == DenseFormat::kCompressed ? 0 : ceil_div(bytes, 128), bytes < 128 ? bytes : 128};
}

/// The tile kernels that there are.
constexpr bool has_tile_kernel(DenseFormat format, int strips, int octets) {
  if (format == DenseFormat::kCompressed && octets > kCompressedOctets) return false;
  if (format == DenseFormat::kTransposed && octets <= kFewOctets) return false;
  if (format == DenseFormat::kTurned) return octets == 10 || (strips == 4 && octets == 12);
  if (strips == 4) return octets <= kFewOctets || octets == 8 || octets == 16;
  if (strips != 8) return false;
  if (format == DenseFormat::kF32) return octets == 16 || octets == 20;
  if (octets == 12) return format == DenseFormat::kBf16;
  return octets == 16 || octets == kWideOctets ||
         (is_plain(format) && (octets == 20 || octets == 24));
}

/// An octet of FP32 weights has only two sums a lane, so with many tokens they travel in pairs.
MXFOUR_INLINE constexpr int exchanged_octets(DenseFormat format, int octets) {
  return format == DenseFormat::kF32 && octets > kFewOctets ? octets / 2 : octets;
}

/// How a tile kernel's sums reach the output.
enum class WayOut {
  kExchange,  // through shared memory, where segments meet
  kBoxes,     // as BF16, by the copy engine
  kFloats,    // as FP32, straight from the registers
  kRows,      // of a turned problem, as BF16, likewise
};

/// An item of work is some strips of outputs times some octets of tokens.
struct DenseLaunch {
  DenseFormat format;
  int strips;  // 1 for the strip kernel, and 4 or 8 for the tile kernel
  int octets;
  int segments;
  int splits = 1;  // blocks of a cluster that share the segments; with many tokens, one or two each
  int teams = 1;   // with few tokens: sets of warps in a block, each with a ring and one segment
  int stages = kStripStages;
  WayOut way_out = WayOut::kExchange;
  bool may_overlap = true;  // with the previous kernel
  int clusters = 0;         // or single blocks; if fewer than the items, each takes several
  int shared_bytes = 0;
};

/// Whether every row of a tensor starts on such a boundary.
bool is_aligned(const Grid3& grid, int bytes);

/// What a launch of kTurned works on: the input takes the weight's place and the weight the
/// input's. That gives the same bits, and tiles of any multiple of 16 outputs.
DenseProblem turned(const DenseProblem& problem);

/// Items of work, in an order that keeps a wave of them within few rows of either operand.
struct Items {
  static constexpr int kBand = 16;
  static constexpr int kFewBatches = 4;  // a tile's are then neighbours, whose reads of it merge

  int first_tiles;  // of outputs, in the first part
  int tiles;        // in both
  int batches;      // of tokens
  int groups;

  struct Place {
    int group;
    int part;
    int tile;  // within the part
    int batch;
  };

  static Items of(const DenseProblem& problem, const DenseLaunch& launch);

  [[nodiscard]] MXFOUR_INLINE int64_t count() const { return int64_t{tiles} * batches * groups; }

  [[nodiscard]] MXFOUR_INLINE Place at(uint32_t index) const {
    Place place{0, 0, static_cast<int>(index), 0};
    if (batches * groups > 1) {  // divisions would be a noticeable part of a short kernel
      place.group = index / (tiles * batches);
      index %= tiles * batches;
      const int band = batches <= kFewBatches ? 1 : kBand;
      const int first = index / (band * batches) * band;
      const int width = tiles - first < band ? tiles - first : band;
      index -= first * batches;
      place.tile = first + index % width;
      place.batch = index / width;
    }
    place.part = place.tile < first_tiles ? 0 : 1;
    place.tile -= place.part * first_tiles;
    return place;
  }
};

/// In the invariant mode, the number of segments for one of the problem's weights.
int segments_of(const Card& card, const DenseProblem& problem, int part);

/// In the invariant mode, both weights must have the same number of segments. `runs_ahead` is
/// Overlap::kRunAhead.
DenseLaunch plan_dense(const Card& card, const DenseProblem& problem, bool runs_ahead = false);

}  // namespace mxfour::cuda
