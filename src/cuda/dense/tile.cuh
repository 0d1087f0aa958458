// What the tile kernel's producer and consumers agree on.
#pragma once

#include "cuda/dense/dense.h"
#include "cuda/dense/multiply.cuh"
#include "cuda/ring.cuh"

namespace mxfour::cuda {

struct TileParameters {
  int stages;
  int splits;
  int own_segments;  // that each block sums
  bool pairs;
  bool stores_boxes;
  DenseParameters dense;
  TensorMap x;
  TensorMap weights[2];
  TensorMap outs[2];
};

/// A block's part of the work.
struct Share {
  uint32_t first_item;
  int rank;

  __device__ __forceinline__ explicit Share(const TileParameters& p)
      : first_item(p.splits > 1 ? ptx::cluster_index() : blockIdx.x),
        rank(p.splits > 1 ? ptx::cluster_rank() : 0) {}
};

}  // namespace mxfour::cuda
