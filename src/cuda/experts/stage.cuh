// What the product kernel's producer and consumers agree on.
#pragma once

#include "cuda/experts/expand.cuh"
#include "cuda/ring.cuh"

namespace mxfour::cuda {

template <class Epilogue>
struct ProductParameters {
  Product product;
  Epilogue epilogue;
  int out_tiles;
  int chunks;  // steps of 64 along K
  int64_t scaling_offset;
  int stages;
};

/// One run of rows times a few tiles of outputs, over the whole of K. It travels with its first
/// stage. A run without octets ends the kernel.
struct Item {
  tiles::Scaling scaling;
  Run run;
  int first_tile;
  int run_index;
};

/// The start of a block's shared memory. The stages follow it.
template <int kOctets>
struct alignas(128) Shared {
  Ring::Barriers barriers;
  Item items[kMaxStages];
  Maxima<kOctets> maxima;
};

/// A stage holds `depth` chunks: their tiles, in the order that they have in memory so that they
/// copy in few pieces, and then their part of the panel.
template <int kItemTiles, bool kBackward>
struct StageLayout {
  /// One octet's activations for one chunk.
  static constexpr int kOctetBytes = tiles::kSide / 8 * Panel::kMatrixBytes;

  int depth;

  [[nodiscard]] __device__ constexpr uint32_t tile(int index, int chunk) const {
    return (kBackward ? chunk * kItemTiles + index : index * depth + chunk) * tiles::kBytes;
  }

  [[nodiscard]] __device__ constexpr uint32_t rows() const {
    return depth * kItemTiles * tiles::kBytes;
  }
};

}  // namespace mxfour::cuda
