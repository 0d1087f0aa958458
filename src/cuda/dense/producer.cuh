// The tile kernel's warp that fills the ring.
#pragma once

#include "cuda/dense/tile.cuh"

namespace mxfour::cuda {

template <DenseFormat kFormat, int kStrips, int kOctets>
struct TileProducer {
  static constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  static constexpr bool kTransposed = kFormat == DenseFormat::kTransposed;
  static constexpr bool kTurned = kFormat == DenseFormat::kTurned;
  static constexpr int kPanels = kTransposed ? kStrips / 4 : kShape.panels;
  static constexpr int kXPanels = kShape.x_panels();
  static constexpr int kDepth = kShape.depth;
  static constexpr int kRows = kStrips * kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kPanelBytes = (kTransposed ? kDepth : kRows) * kShape.row_bytes;
  static constexpr int kCellsBytes = kStrips * compressed::kPairBytes;

  static constexpr int kWeightBytes = kStrips * kShape.strip_bytes();

  /// An item's operands.
  struct Sources {
    const uint8_t* cells;
    const TensorMap* map;
    int row;
    int token;
    int group;

    __device__ __forceinline__ int3 box(int chunk, int panel) const {
      if (kTransposed) return {row + panel * 64, chunk * kDepth, group};
      return {chunk * kDepth + panel * 128 / element_bytes(kFormat), row, group};
    }
  };

  const TileParameters& p;
  Ring ring;

  __device__ __forceinline__ void produce(const Share& share) {
    const int first = p.dense.start_of(share.first_segment, kDepth);
    const int last = p.dense.start_of(share.first_segment + p.own_segments, kDepth);
    uint32_t item = share.first_item;
    Sources sources = sources_of(item);

    // Before the input exists, the first weights go into the ring, or else as far as L2.
    const int ahead = min(last, first + p.stages);
    const int copied = kOctets <= kFewOctets && p.dense.runs_ahead ? ahead : first;
    Ring early = ring;
#pragma unroll 1
    for (int chunk = first; chunk < copied; ++chunk) {
      auto copier = early.acquire<ptx::BulkCopier>();
      copy_weights(copier, early.address(), sources, chunk);
      early.leave();
    }
#pragma unroll 1
    for (int chunk = copied; p.dense.prefetches && chunk < ahead; ++chunk) prefetch(sources, chunk);
    ptx::follow_previous_kernel();
    while (true) {
#pragma unroll 1
      for (int chunk = first; chunk < last; ++chunk) {
        auto copier = ring.acquire<ptx::BulkCopier>();
        if (chunk < copied) {
          copier.count(kWeightBytes);
        } else {
          copy_weights(copier, ring.address(), sources, chunk);
        }
        copy_activations(copier, sources, chunk);
        ring.publish(copier);
      }
      if (kStrips < 8 || p.way_out == WayOut::kExchange) return;
      if ((item += gridDim.y) >= p.dense.items.count()) return;
      sources = sources_of(item);
    }
  }

  __device__ __forceinline__ Sources sources_of(uint32_t item) const {
    const Items::Place place = p.dense.items.at(item);
    return {p.dense.problem.parts[place.part].weight.compressed +
                compressed::pair_offset(place.tile * kStrips, 0, p.dense.chunks),
            &p.weights[place.part], place.tile * kRows, place.batch * kTokens, place.group};
  }

  __device__ __forceinline__ void prefetch(const Sources& from, int chunk) const {
    if (kTurned) return ptx::prefetch_box(&p.x, {chunk * kDepth, from.token, 0});
    if (kPanels == 0 && ptx::is_elected())
      ptx::prefetch(from.cells + chunk * kCellsBytes, kCellsBytes);
    for (int i = 0; i < kPanels; ++i) ptx::prefetch_box(from.map, from.box(chunk, i));
  }

  __device__ __forceinline__ void copy_weights(ptx::BulkCopier& copier, uint32_t stage,
                                               const Sources& from, int chunk) const {
    const uint32_t to = Stage<kFormat, kStrips, kOctets>{stage, 0}.weights(0);
    if (kPanels == 0) copier.copy(to, from.cells + chunk * kCellsBytes, kCellsBytes, p.keep);
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      copier.copy_box(to + i * kPanelBytes, from.map, from.box(chunk, i), kPanelBytes,
                      kTurned ? ptx::Keep::kUsual : p.keep);
  }

  __device__ __forceinline__ void copy_activations(ptx::BulkCopier& copier, const Sources& from,
                                                   int chunk) const {
#pragma unroll
    for (int i = 0; i < kXPanels; ++i) {
      copier.copy_box(ring.address() + i * kTokens * 128, &p.x,
                      {chunk * kDepth + i * 64, from.token, from.group}, kTokens * 128,
                      kTurned ? p.keep : ptx::Keep::kUsual);
    }
  }
};

}  // namespace mxfour::cuda
