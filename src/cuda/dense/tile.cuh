// What the tile kernel's producers and consumers agree on.
#pragma once

#include "cuda/dense/dense.h"
#include "cuda/dense/multiply.cuh"
#include "cuda/dense/sink.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ring.cuh"

namespace mxfour::cuda {

/// Where a block's weights begin, in a form that takes a few instructions: their first bytes are
/// on their way while the block sets itself up.
struct HeadStart {
  const char* weights;
  uint32_t row_stride;
  uint32_t row_bytes;  // or a tile's, if they are compressed; 0 if items are not simply tiles
  uint32_t last_row;
  int segment_length;
};

struct TileParameters {
  HeadStart head;
  int teams;
  int own_segments;  // that each team sums
  int stages;
  int splits;
  int slots;  // see Exchange
  WayOut way_out;
  ptx::Keep keep;  // of the weights
  DenseParameters dense;
  TensorMap x;
  TensorMap weights[2];
  TensorMap outs[2];
};

/// The start of a block's shared memory. The rings follow, and then the boxes or the inbox.
struct TileBarriers {
  using OfRing = Ring::BarriersFor<kMaxTileStages>;

  OfRing rings[kMaxTeams];
  uint64_t inbox[8];  // one for each strip
};
static_assert(sizeof(TileBarriers) <= kBarrierBytes);

/// A team's part of the work. The grid has a cluster's blocks along x, and items along y and z.
struct Share {
  uint32_t first_item;
  int rank;
  int first_segment;

  __device__ __forceinline__ Share(const TileParameters& p, int team)
      : first_item(blockIdx.z * kGridSide + blockIdx.y),
        rank(blockIdx.x),
        first_segment((rank * p.teams + team) * p.own_segments) {}
};

}  // namespace mxfour::cuda
