// The warp that draws work items from the queue and streams them into the ring.
#pragma once

#include <type_traits>

#include "cuda/experts/stage.cuh"

namespace mxfour::cuda {

template <Kernel kKernel, class Epilogue>
struct Producer {
  static constexpr bool kBackward = Epilogue::kBackward;
  static constexpr int kItemTiles = shape_of(kKernel).tiles();
  static constexpr ptx::Keep kKeep =
      shape_of(kKernel).is_for_few() ? ptx::Keep::kBriefly : ptx::Keep::kUsual;

  using Copier =
      std::conditional_t<shape_of(kKernel).bulk_copies, ptx::BulkCopier, ptx::LaneCopier>;
  using Layout = StageLayout<kItemTiles, kBackward>;

  const ProductParameters<Epilogue>& p;
  Item* items;  // one for each stage
  Ring ring;

  __device__ __forceinline__ void produce() {
    const Schedule& schedule = p.product.schedule;
    const int slabs = ceil_div(p.out_tiles, kItemTiles);

    // The schedule is two kernels old, so it can be read while the panel is still being written.
    int item = blockIdx.x;
    Run run = load_run(schedule.runs + item / slabs);
    const int count = __ldcg(&schedule.totals->runs) * slabs;
    const Relay& relay = p.product.relay;
    const bool is_relayed = std::is_same_v<Epilogue, Scatter<false>> && relay.finished != nullptr;
    if (!is_relayed) ptx::follow_previous_kernel();

    while (item < count) {
      if (is_relayed) ptx::wait_for_count(relay.finished + item / slabs, relay.due);
      stream(run, item / slabs, item % slabs * kItemTiles);
      if (count <= gridDim.x) break;
      if (ptx::lane_id() == 0) item = gridDim.x + atomicAdd(p.product.queue, 1);
      item = __shfl_sync(~0U, item, 0);
      if (item < count) run = load_run(schedule.runs + item / slabs);
    }
    ring.publish(announce({}, 0, 0));
    if (is_relayed) ptx::follow_previous_kernel();
    Copier::drain();
  }

  /// Acquires an item's first stage.
  __device__ __forceinline__ Copier announce(const Run& run, int run_index, int first_tile) {
    const Copier copier = ring.acquire<Copier>();
    if (ptx::lane_id() == 0) {
      items[ring.stage()].run = run;
      items[ring.stage()].first_tile = first_tile;
      items[ring.stage()].run_index = run_index;
    }
    return copier;
  }

  /// A lone warp runs this with nothing to hide its latencies, so addresses only ever step.
  __device__ __forceinline__ void stream(const Run& run, int run_index, int first_tile) {
    const Layout layout{shape_of(kKernel).depth(run.octets)};
    const int count = min(kItemTiles, p.out_tiles - first_tile);
    const int chunk_bytes = run.octets * Layout::kOctetBytes;
    const int64_t pitch = int64_t{kBackward ? p.out_tiles : p.chunks} * tiles::kBytes;
    const uint8_t* matrix = p.product.weights.data + run.expert * p.product.weights.stride;
    const uint8_t* weights = matrix + first_tile * (kBackward ? tiles::kBytes : pitch);
    const int64_t weights_step = layout.depth * (kBackward ? pitch : tiles::kBytes);
    const auto* rows = reinterpret_cast<const uint8_t*>(p.product.in.matrices(run, 0));

    Copier copier = announce(run, run_index, first_tile);
    tiles::Scaling& scaling = items[ring.stage()].scaling;
    copier.copy(ptx::shared_address(&scaling), matrix + p.scaling_offset, sizeof scaling);

    for (int left = p.chunks;;) {
      const int chunks = min(layout.depth, left);
      const uint32_t stage = ring.address();
      if constexpr (kBackward) {
        const uint8_t* from = weights;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk, from += pitch) {
          copier.copy(stage + layout.tile(0, chunk), from, count * tiles::kBytes);
        }
      } else {
#pragma unroll
        for (int tile = 0; tile < kItemTiles; ++tile) {
          if (tile < count) {
            copier.copy(stage + layout.tile(tile, 0), weights + tile * pitch,
                        chunks * tiles::kBytes, kKeep);
          }
        }
      }
      copier.copy(stage + layout.rows(), rows, chunks * chunk_bytes);
      ring.publish(copier);
      if ((left -= layout.depth) <= 0) break;
      weights += weights_step;
      rows += layout.depth * chunk_bytes;
      copier = ring.acquire<Copier>();
    }

#pragma unroll 1
    for (int slab = 0; slab * kSlabRanks < p.product.factor.rank; ++slab) {
      copier = ring.acquire<Copier>();
      Expand<kItemTiles>::fill(copier, ring.address(), p.product, run, first_tile, slab);
      ring.publish(copier);
    }

    if constexpr (std::is_same_v<Epilogue, GateUpGradient>) {  // what the epilogue is about to read
      const uint32_t* saved = p.epilogue.saved.matrices(run, first_tile * 16);
      if (ptx::lane_id() == 0) ptx::prefetch(saved, count * 2 * chunk_bytes);
    }
  }
};

}  // namespace mxfour::cuda
