// The variants of the product kernel. All of them sum K in the same order, 16 at a time and never
// split, so the choice among them does not change a result.
#pragma once

#include "format/bits.h"
#include "format/tiles.h"

namespace mxfour::cuda {

/// Eight rows of activations: the N of one mma, and the unit in which rows are scheduled.
constexpr int kOctet = 8;

enum class Kernel { kSm90Narrow, kSm90Few, kSm90Many, kSm90A, kSm90B, kSm90C, kSm90D, kSm90E, kSm80Few, kSm80Many };

struct KernelShape {
  bool bulk_copies;
  bool wgmma;
  int groups;           // consumer warp groups
  int tiles_per_group;  // tiles of outputs that each sums
  int octets;           // the longest run of rows
  int residents;        // thread blocks that fit an SM
  bool backward;        // whether the transposed products are compiled
  int unroll = 1;

  [[nodiscard]] MXFOUR_INLINE constexpr int tiles() const { return groups * tiles_per_group; }
  [[nodiscard]] MXFOUR_INLINE constexpr int consumers() const { return groups * 128; }

  /// Registers change hands by whole warp groups, so with wgmma the producer warp has three idle peers.
  [[nodiscard]] MXFOUR_INLINE constexpr int threads() const { return consumers() + (wgmma ? 128 : 32); }

  /// Shared memory for one step of 64 along K.
  [[nodiscard]] MXFOUR_INLINE constexpr int chunk_bytes(int run_octets) const {
    return tiles() * tiles::kBytes + run_octets * kOctet * tiles::kSide * 2;
  }
};

MXFOUR_INLINE constexpr KernelShape shape_of(Kernel kernel) {
  switch (kernel) {
    case Kernel::kSm90Narrow: return {true, false, 2, 1, 2, 3, false, 3};
    case Kernel::kSm90Few: return {true, false, 4, 1, 2, 1, false, 3};
    case Kernel::kSm90Many: return {true, true, 4, 1, 16, 1, true};
    case Kernel::kSm90A: return {true, true, 2, 1, 32, 1, false};
    case Kernel::kSm90B: return {true, true, 3, 1, 24, 1, true};
    case Kernel::kSm90C: return {true, false, 2, 2, 5, 2, false, 2};
    case Kernel::kSm90D: return {true, false, 3, 1, 2, 2, false, 3};
    case Kernel::kSm90E: return {true, false, 1, 1, 2, 4, false, 4};
    case Kernel::kSm80Few: return {false, false, 4, 1, 2, 1, false};
    default: return {false, false, 2, 2, 10, 1, true};
  }
}

constexpr int kMaxStages = 8;

/// An upper bound on what a product kernel keeps in shared memory beside its stages.
MXFOUR_INLINE constexpr int fixed_shared_bytes(KernelShape shape) {
  return 512 + shape.octets * kOctet * 32;
}

}  // namespace mxfour::cuda
