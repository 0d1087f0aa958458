// The variants of the product kernel. All of them sum K in the same order, 16 at a time and never
// split, so the choice among them does not change a result.
#pragma once

#include "format/bits.h"
#include "format/tiles.h"

namespace mxfour::cuda {

/// Eight rows of activations: the N of one mma, and the unit in which rows are scheduled.
constexpr int kOctet = 8;

enum class Kernel {
  kSm90Narrow,  // runs of up to 16 rows, in items of one tile, which share out most evenly
  kSm90Few,     // the same in items of four tiles, which read the rows a quarter as often
  kSm90Some,    // up to 64 rows; fewer reads of them leave the card a faster clock
  kSm90Mid,     // up to 128 rows; four groups hide each other's decoding
  kSm90Many,    // up to 192 rows, for less decoding a row
  kSm80Narrow,
  kSm80Few,
  kSm80Many,
};

struct KernelShape {
  bool bulk_copies;
  bool wgmma;
  int groups;           // consumer warp groups
  int tiles_per_group;  // tiles of outputs that each sums
  int octets;           // the longest run of rows
  int residents;        // the most thread blocks on an SM
  int stage_bytes;

  [[nodiscard]] MXFOUR_INLINE constexpr int tiles() const { return groups * tiles_per_group; }
  [[nodiscard]] MXFOUR_INLINE constexpr int consumers() const { return groups * 128; }

  /// Whether the producer gives its registers to the sums. They change hands by whole warp groups,
  /// so it then has three idle peers.
  [[nodiscard]] MXFOUR_INLINE constexpr bool trades_registers() const { return octets > 8; }

  [[nodiscard]] MXFOUR_INLINE constexpr int threads() const {
    return consumers() + (trades_registers() ? 128 : 32);
  }

  /// The kernels for few rows are unrolled further, run only forward, and seldom read a weight
  /// twice.
  [[nodiscard]] MXFOUR_INLINE constexpr bool is_for_few() const {
    return octets <= (wgmma ? 8 : 2);
  }

  /// How many chunks, or steps of 64 along K, a stage holds for a run of this length.
  [[nodiscard]] MXFOUR_INLINE constexpr int depth(int run_octets) const {
    return stage_bytes / (tiles() * tiles::kBytes + run_octets * kOctet * tiles::kSide * 2);
  }

  /// An upper bound on the shared memory beside the stages.
  [[nodiscard]] MXFOUR_INLINE constexpr int fixed_bytes() const {
    return 512 + octets * kOctet * 32;
  }
};

/// Stage sizes leave room for three or four stages on Hopper, and for two in SM86's 99 KiB.
MXFOUR_INLINE constexpr KernelShape shape_of(Kernel kernel) {
  // clang-format off
  switch (kernel) {                //  bulk   wgmma  groups tiles octets residents stage
    case Kernel::kSm90Narrow: return {true,  false, 1,     1,    2,     4,        16896};
    case Kernel::kSm90Few:    return {true,  false, 4,     1,    2,     1,        53760};
    case Kernel::kSm90Some:   return {true,  true,  4,     1,    8,     1,        56320};
    case Kernel::kSm90Mid:    return {true,  true,  4,     1,    16,    1,        56320};
    case Kernel::kSm90Many:   return {true,  true,  3,     1,    24,    1,        74752};
    case Kernel::kSm80Narrow: return {false, false, 1,     1,    2,     4,        12800};
    case Kernel::kSm80Few:    return {false, false, 4,     1,    2,     2,        21504};
    default:                  return {false, false, 2,     2,    8,     1,        33792};
  }
  // clang-format on
}

constexpr int kMaxStages = 8;

}  // namespace mxfour::cuda
