// The product kernel: persistent blocks, each with one producer warp and several consumer groups.
//
// A work item is one run of rows times a few tiles of outputs, over the whole of K. The weights are
// the A operand, decoded in registers, and the rows are N, so one row costs no more than eight.
// A stage holds as many chunks (steps of 64 along K) as fit: their tiles, then their activations.
#pragma once

#include <type_traits>

#include "core/fail.h"
#include "cuda/experts/decode.cuh"
#include "cuda/experts/epilogues.cuh"
#include "cuda/experts/ring.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace mxfour::cuda {

/// Travels with an item's first stage. A run without octets ends the kernel.
struct Item {
  tiles::Scaling scaling;
  int expert;
  int first_octet;
  int octets;
  int first_tile;
};

template <class Epilogue>
struct ProductParameters {
  Product product;
  Epilogue epilogue;
  int out_tiles;
  int chunks;
  int64_t scaling_offset;
  int stages;
};

template <Kernel kKernel, class Epilogue>
class ProductBlock {
  static constexpr KernelShape kShape = shape_of(kKernel);
  static constexpr bool kBackward = Epilogue::kBackward;
  static constexpr int kGroups = kShape.groups;
  static constexpr int kGroupTiles = kShape.tiles_per_group;
  static constexpr int kItemTiles = kShape.tiles();
  static constexpr int kMaxOctets = kShape.octets;
  static constexpr int kConsumers = kShape.consumers();
  static constexpr bool kWgmma = kShape.wgmma;
  static constexpr bool kFew = kShape.is_for_few();
  static constexpr int kOctetChunkBytes = 8 * Panel::kMatrixBytes;

  static_assert(!kWgmma || kGroupTiles == 1);
  static_assert(kShape.depth(kMaxOctets) >= 1);

  using Copier = std::conditional_t<kShape.bulk_copies, ptx::BulkCopier, ptx::LaneCopier>;
  using Sums = float[kGroupTiles][kMaxOctets][4];

 public:
  struct alignas(128) Shared {
    Ring::Barriers barriers;
    Item items[kMaxStages];
    Maxima<kMaxOctets> maxima;
  };
  static_assert(sizeof(Shared) <= kShape.fixed_bytes());

  __device__ __forceinline__ ProductBlock(const ProductParameters<Epilogue>& p, Shared& shared)
      : p_(p),
        shared_(shared),
        ring_(shared.barriers, &shared + 1, p.stages, shape_of(kKernel).stage_bytes) {}

  __device__ __forceinline__ void run() {
    // With wgmma, the producer's warp group hands its registers to the accumulators.
    constexpr int kThreads = kConsumers + 128;
    constexpr int kPool = 65536 / kThreads / 8 * 8 * kThreads;
    constexpr int kProducerRegisters = 32;
    constexpr int kConsumerRegisters = (kPool - 128 * kProducerRegisters) / kConsumers / 8 * 8;

    ring_.template init<Copier>(kConsumers / 32);
    const int warp =
        __shfl_sync(~0U, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
    if (warp >= kConsumers / 32) {
      if constexpr (kWgmma) ptx::give_up_registers<kProducerRegisters>();
      if (warp == kConsumers / 32) produce();
    } else {
      if constexpr (kWgmma) ptx::claim_registers<kConsumerRegisters>();
      consume(warp / 4, warp % 4);
    }
  }

 private:
  /// Where a tile lies in a stage. Tiles keep the order that they have in memory, to copy in few
  /// pieces.
  static __device__ __forceinline__ uint32_t tile_offset(int tile, int chunk, int depth) {
    return (kBackward ? chunk * kItemTiles + tile : tile * depth + chunk) * tiles::kBytes;
  }

  // ---- Producer ----

  __device__ __forceinline__ void produce() {
    const Product& product = p_.product;
    const int slabs = ceil_div(p_.out_tiles, kItemTiles);
    const auto load_run = [&](int item) {
      const int4 run = __ldcg(reinterpret_cast<const int4*>(product.schedule.runs + item / slabs));
      return Run{run.x, run.y, run.z};
    };

    // The schedule is at least two kernels old, so it can be read while the panel is still being
    // written.
    int item = blockIdx.x;
    Run run = load_run(item);
    const int items = __ldcg(&product.schedule.totals->runs) * slabs;
    ptx::follow_previous_kernel();

    while (item < items) {
      stream_item(run, item % slabs * kItemTiles);
      if (items <= gridDim.x) break;
      if (ptx::lane_id() == 0) item = gridDim.x + atomicAdd(product.queue, 1);
      item = __shfl_sync(~0U, item, 0);
      if (item < items) run = load_run(item);
    }
    const Copier copier = ring_.template acquire<Copier>();
    if (ptx::lane_id() == 0) shared_.items[ring_.stage()].octets = 0;
    ring_.publish(copier);
    Copier::drain();
  }

  __device__ __forceinline__ const uint8_t* matrix(const Run& run) const {
    return p_.product.weights.data + run.expert * p_.product.weights.stride;
  }

  /// A lone warp runs this with nothing to hide its latencies, so addresses only ever step.
  __device__ __forceinline__ void stream_item(const Run& run, int first_tile) {
    const int count = min(kItemTiles, p_.out_tiles - first_tile);
    const int depth = shape_of(kKernel).depth(run.octets);
    const int chunk_bytes = run.octets * kOctetChunkBytes;
    const int64_t tile_row_bytes = int64_t{kBackward ? p_.out_tiles : p_.chunks} * tiles::kBytes;
    const uint8_t* weights =
        matrix(run) + first_tile * (kBackward ? tiles::kBytes : tile_row_bytes);
    const int64_t weights_step = depth * (kBackward ? tile_row_bytes : tiles::kBytes);
    const auto* rows = reinterpret_cast<const uint8_t*>(p_.product.in.matrices(run, 0));

    Copier copier = ring_.template acquire<Copier>();
    Item& item = shared_.items[ring_.stage()];
    if (ptx::lane_id() == 0)
      *reinterpret_cast<int4*>(&item.expert) = {run.expert, run.first_octet, run.octets,
                                                first_tile};
    copier.copy(ptx::shared_address(&item.scaling), matrix(run) + p_.scaling_offset,
                sizeof item.scaling);

    for (int left = p_.chunks;;) {
      const int chunks = min(depth, left);
      const uint32_t stage = ring_.address();
      if constexpr (kBackward) {
        const uint8_t* from = weights;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk, from += tile_row_bytes) {
          copier.copy(stage + tile_offset(0, chunk, depth), from, count * tiles::kBytes);
        }
      } else {
#pragma unroll
        for (int tile = 0; tile < kItemTiles; ++tile) {
          if (tile < count)
            copier.copy(stage + tile_offset(tile, 0, depth), weights + tile * tile_row_bytes,
                        chunks * tiles::kBytes);
        }
      }
      copier.copy(stage + depth * kItemTiles * tiles::kBytes, rows, chunks * chunk_bytes);
      ring_.publish(copier);
      if ((left -= depth) <= 0) break;
      weights += weights_step;
      rows += depth * chunk_bytes;
      copier = ring_.template acquire<Copier>();
    }
    if constexpr (std::is_same_v<Epilogue, GateUpGradient>) {  // what the epilogue is about to read
      if (ptx::lane_id() == 0)
        ptx::prefetch(p_.epilogue.saved.matrices(run, first_tile * 16), count * 2 * chunk_bytes);
    }
  }

  // ---- Consumers ----

  __device__ __forceinline__ void consume(int group, int warp) {
    while (true) {
      ring_.wait();
      const Item item = shared_.items[ring_.stage()];
      if (item.octets == 0) return;

      Sums sums = {};
      const int tiles = p_.out_tiles - item.first_tile;
      Strip strips[kGroupTiles];
#pragma unroll
      for (int t = 0; t < kGroupTiles; ++t) {
        const int tile = t * kGroups + group;
        const int index = (item.first_tile + tile) * tiles::kStrips + warp;
        strips[t] = {.run = {item.expert, item.first_octet, item.octets},
                     .rows = p_.product.schedule.rows + int64_t{item.first_octet} * kOctet,
                     .gain = item.scaling.gain,
                     .index = index,
                     .bias = load_bias(p_.epilogue, item.expert, index),
                     .exists = tile < tiles};
      }

      const bool wide = item.scaling.wide != 0;
      if constexpr (!kFew) {
        accumulate_any<1, kMaxOctets>(item.octets, sums, Decoder<kBackward>(warp, wide), group,
                                      tiles);
      } else if (wide) {  // a branch inside an unrolled loop would keep its chunks from overlapping
        accumulate_any<1, kMaxOctets>(item.octets, sums, Decoder<kBackward>(warp, true), group,
                                      tiles);
      } else {
        accumulate_any<1, kMaxOctets>(item.octets, sums, Decoder<kBackward>(warp, false), group,
                                      tiles);
      }

      finish<kConsumers>(p_.epilogue, strips, sums, shared_.maxima);
    }
  }

  /// Each run length has its own loop, so no tensor-core time goes to padding beyond an octet.
  template <int kLow, int kHigh, class... Arguments>
  __device__ __forceinline__ void accumulate_any(int octets, Sums& sums,
                                                 const Arguments&... arguments) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    if constexpr (kLow == kHigh) {
      accumulate<kLow>(sums, arguments...);
    } else if (octets <= kMiddle) {
      accumulate_any<kLow, kMiddle>(octets, sums, arguments...);
    } else {
      accumulate_any<kMiddle + 1, kHigh>(octets, sums, arguments...);
    }
  }

  template <int kOctets>
  __device__ __forceinline__ void accumulate(Sums& sums, const Decoder<kBackward>& decoder,
                                             int group, int tiles) {
    constexpr int kDepth = shape_of(kKernel).depth(kOctets);
#pragma unroll 1
    for (int left = p_.chunks; left > 0; left -= kDepth) {
      ring_.wait();
      const uint32_t weights = ring_.address() + tile_offset(group, 0, kDepth);
      const uint32_t rows = ring_.address() + kDepth * kItemTiles * tiles::kBytes;
      if (kGroups == 1 || group < tiles) {
        if constexpr (kWgmma) {
          multiply_group<kOctets, kDepth>(sums[0], decoder, weights, rows, min(left, kDepth));
        } else if (kFew && left >= kDepth) {
#pragma unroll
          for (int chunk = 0; chunk < kDepth; ++chunk)
            multiply_warp<kOctets, kDepth>(sums, decoder, weights, rows, chunk);
        } else {
#pragma unroll 1
          for (int chunk = 0; chunk < min(left, kDepth); ++chunk)
            multiply_warp<kOctets, kDepth>(sums, decoder, weights, rows, chunk);
        }
      }
      ring_.release();
    }
  }

  /// A stage with wgmma. A group waits for each chunk's result: meanwhile the others decode, and
  /// while it decodes they keep the tensor cores busy.
  template <int kOctets, int kDepth>
  static __device__ __forceinline__ void multiply_group(float (&sums)[kMaxOctets][4],
                                                        const Decoder<kBackward>& decoder,
                                                        uint32_t weights, uint32_t rows,
                                                        int chunks) {
    constexpr int kStepBytes = 2 * kOctets * Panel::kMatrixBytes;
    uint64_t b = ptx::describe(rows, kStepBytes / 2);
    auto packed = decoder.load(weights);
#pragma unroll 1
    do {
      Fragments a;
      decoder.decode(packed, a);
#pragma unroll
      for (int i = 0; i < 16; ++i) ptx::pin(a[i / 4][i % 4]);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step, b += kStepBytes / 16)
        ptx::wgmma<kOctets>(sums, a[step], b);
      ptx::wgmma_commit();
      // After the last chunk this reads other bytes of the stage, which go unused.
      packed = decoder.load(weights += tile_offset(0, 1, kDepth));
      ptx::wgmma_wait();
#pragma unroll
      for (int i = 0; i < kOctets * 4; ++i) ptx::pin(sums[i / 4][i % 4]);
    } while (--chunks > 0);
  }

  /// One chunk with mma.sync. A tile past the matrix's edge decodes leftovers, and its sums go
  /// unused.
  template <int kOctets, int kDepth>
  static __device__ __forceinline__ void multiply_warp(Sums& sums,
                                                       const Decoder<kBackward>& decoder,
                                                       uint32_t weights, uint32_t rows, int chunk) {
    constexpr int kGroupBytes = kOctets * Panel::kMatrixBytes;
    Fragments a[kGroupTiles];
#pragma unroll
    for (int t = 0; t < kGroupTiles; ++t)
      decoder.decode(decoder.load(weights + tile_offset(t * kGroups, chunk, kDepth)), a[t]);
    rows += (chunk * 8 + ptx::lane_id() / 8) * kGroupBytes + ptx::lane_id() % 8 * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        uint32_t b[4];
        ptx::load_matrices<false>(rows + half * 4 * kGroupBytes + j * Panel::kMatrixBytes, b);
#pragma unroll
        for (int t = 0; t < kGroupTiles; ++t) {
          ptx::mma(sums[t][j], a[t][2 * half], b[0], b[1]);
          ptx::mma(sums[t][j], a[t][2 * half + 1], b[2], b[3]);
        }
      }
    }
  }

  const ProductParameters<Epilogue>& p_;
  Shared& shared_;
  Ring ring_;
};

template <Kernel kKernel, class Epilogue>
__global__ void __launch_bounds__(shape_of(kKernel).threads(), shape_of(kKernel).residents)
    product_kernel(const __grid_constant__ ProductParameters<Epilogue> p) {
  extern __shared__ __align__(128) char memory[];
  using Block = ProductBlock<kKernel, Epilogue>;
  Block(p, *reinterpret_cast<typename Block::Shared*>(memory)).run();
}

template <Kernel kKernel>
void launch_product(const Stream& stream, const Launch& launch, const Product& product,
                    const Epilogue& epilogue) {
  const auto launch_with = [&]<class E>(const E& e) {
    if constexpr (E::kBackward && shape_of(kKernel).is_for_few()) {
      fail("experts", "the planned kernel has no backward product");
    } else {
      const tiles::Grid grid = tiles::grid_of(product.weights.shape);
      const ProductParameters<E> parameters{
          .product = product,
          .epilogue = e,
          .out_tiles = static_cast<int>(E::kBackward ? grid.columns : grid.rows),
          .chunks = static_cast<int>(E::kBackward ? grid.rows : grid.columns),
          .scaling_offset = grid.rows * grid.columns * tiles::kBytes,
          .stages = launch.stages};
      stream.launch(product_kernel<kKernel, E>,
                    {.x = launch.blocks,
                     .threads = shape_of(kKernel).threads(),
                     .shared_bytes = launch.shared_bytes},
                    parameters);
    }
  };
  std::visit(launch_with, epilogue);
}

}  // namespace mxfour::cuda
