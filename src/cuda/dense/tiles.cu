// The tile kernel: one warp streams both operands into a ring, and a warp for each strip
// multiplies.
//
// An item's segments are either all summed by one block, one after another, or shared among the
// blocks of a cluster, which then read each other's sums.
#include "core/fail.h"
#include "cuda/dense/dense.h"
#include "cuda/dense/multiply.cuh"
#include "cuda/dense/sink.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"

namespace mxfour::cuda {
namespace {

using TileRing = Ring<kMaxDenseStages>;

struct TileParameters : DenseParameters {
  TensorMap x;
  TensorMap weights[2];
  int stages;
  int splits;
  int own_segments;  // that each block sums
  bool pairs;
};

/// A block's part of the work, from its place in the grid: clusters that split items lie along x.
struct Share {
  int rank;
  uint32_t first_item;
  uint32_t item_step;

  __device__ __forceinline__ explicit Share(const TileParameters& p)
      : rank(p.splits > 1 ? ptx::cluster_rank() : 0),
        first_item(p.splits > 1 ? ptx::cluster_index() : blockIdx.x),
        item_step(gridDim.x) {}
};

template <DenseFormat kFormat, int kStrips, int kOctets>
struct Producer {
  static constexpr Geometry kShape = geometry_of(kFormat);
  static constexpr int kPanels = kShape.panels;
  static constexpr int kRows = kStrips * kShape.rows;
  static constexpr int kTokens = kOctets * kOctet;
  static constexpr int kCellBytes = kStrips * kShape.strip_bytes();
  static constexpr int kXPanels = kShape.x_panels();
  static constexpr int kDepth = kShape.depth;

  const TileParameters& p;
  TileRing ring;

  __device__ __forceinline__ void produce() {
    const Share share(p);
    const int first = p.bounds[share.rank * p.own_segments];
    const int last = p.bounds[(share.rank + 1) * p.own_segments];
    if (p.prefetches) {
      const Items::Place place = p.items.at(share.first_item);
      for (int chunk = first; chunk < min(last, first + p.stages); ++chunk) prefetch(place, chunk);
    }
    ptx::follow_previous_kernel();
#pragma unroll 1
    for (uint32_t item = share.first_item; item < p.items.count(); item += share.item_step) {
      const Items::Place place = p.items.at(item);
#pragma unroll 1
      for (int chunk = first; chunk < last; ++chunk) {
        auto copier = ring.acquire<ptx::BulkCopier>();
        copy_weights(copier, place, chunk);
        copy_activations(copier, place, chunk);
        ring.publish(copier);
      }
    }
  }

  __device__ __forceinline__ const uint8_t* cells(Items::Place place, int chunk) const {
    return p.problem.parts[place.part].weight.compressed +
           compressed::cell_index(place.tile * kStrips, chunk, p.chunks()) *
               sizeof(compressed::Cell);
  }

  __device__ __forceinline__ int3 box(Items::Place place, int chunk, int panel) const {
    return {chunk * kDepth + panel * 128 / element_bytes(kFormat), place.tile * kRows, place.group};
  }

  __device__ __forceinline__ void prefetch(Items::Place place, int chunk) const {
    if (kPanels == 0 && ptx::lane_id() == 0) ptx::prefetch(cells(place, chunk), kCellBytes);
    for (int i = 0; i < kPanels; ++i)
      ptx::prefetch_box(&p.weights[place.part], box(place, chunk, i));
  }

  __device__ __forceinline__ void copy_weights(ptx::BulkCopier& copier, Items::Place place,
                                               int chunk) const {
    const uint32_t to = weights_in<kFormat, kOctets>(ring.address(), 0);
    if (kPanels == 0) copier.copy(to, cells(place, chunk), kCellBytes);
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      copier.copy_box(to + i * kRows * 128, &p.weights[place.part], box(place, chunk, i),
                      kRows * 128);
  }

  __device__ __forceinline__ void copy_activations(ptx::BulkCopier& copier, Items::Place place,
                                                   int chunk) const {
#pragma unroll
    for (int i = 0; i < kXPanels; ++i) {
      const uint32_t to = ring.address() + i * kTokens * 128;
      const int3 at{chunk * kDepth + i * 64, place.batch * kTokens, place.group};
      if (kOctets > kFewOctets && p.pairs) {
        const int own = blockIdx.x % 2 * (kTokens / 2);
        copier.share_box(to + own * 128, &p.x, {at.x, at.y + own, at.z}, kTokens / 2 * 128);
      } else {
        copier.copy_box(to, &p.x, at, kTokens * 128);
      }
    }
  }
};

template <DenseFormat kFormat, int kStrips, int kOctets>
struct Consumer {
  static constexpr int kRows = geometry_of(kFormat).rows;
  static constexpr int kTurned = kOctets < kFewOctets ? kOctets : kFewOctets;  // at a time
  using Sums = float[kOctets][4];

  const TileParameters& p;
  TileRing ring;
  int warp;
  float* turning;  // each warp's few octets
  float* stages;   // the ring's memory

  __device__ __forceinline__ void consume() {
    const Share share(p);
    ptx::follow_previous_kernel();
#pragma unroll 1
    for (uint32_t item = share.first_item; item < p.items.count(); item += share.item_step) {
      const Items::Place place = p.items.at(item);
      const Strip strip{p.problem.parts[place.part], place.group,
                        (place.tile * kStrips + warp) * kRows, place.batch * kOctets * kOctet};
      const Sink sink(strip, kRows);
      const int* bounds = p.bounds + share.rank * p.own_segments;
      Decoder<kFormat> decoder(strip, bounds[0]);
      Sums total = {};
#pragma unroll 1
      for (int segment = 0; segment < p.own_segments; ++segment) {
        Sums sums = {};
        sum_segment(decoder, bounds[segment], bounds[segment + 1], sums);
        decoder.finish(sums);
        if (p.splits > 1 && segment + 1 == p.own_segments)
          return add_across_cluster(sink, share.rank, total, sums);
#pragma unroll
        for (int i = 0; i < kOctets * 4; ++i) total[i / 4][i % 4] += sums[i / 4][i % 4];
      }
      store(sink, total);
    }
    if (p.pairs) ptx::outlive_cluster();
  }

  __device__ __forceinline__ void sum_segment(Decoder<kFormat>& decoder, int first, int last,
                                              Sums& sums) {
    if constexpr (kOctets <= kFewOctets) {
#pragma unroll 1
      for (int chunk = first; chunk < last; ++chunk) {
        decoder.begin(chunk);
        ring.wait();
        multiply_as_warp<kStrips>(decoder, ring.address(), warp, sums);
        ring.release();
      }
    } else {
      int held = -1;  // the stage that the tensor cores may still be reading
      pin(sums);
#pragma unroll 1
      for (int chunk = first; chunk < last; ++chunk) {
        decoder.begin(chunk);
        ring.wait();
        multiply_as_group(decoder, held, sums);
        held = ring.leave();
      }
      ptx::wgmma_wait();
      pin(sums);
      release(held);
    }
  }

  /// Starts a chunk's products, and releases `held` once the last chunk's are done.
  __device__ __forceinline__ void multiply_as_group(Decoder<kFormat>& decoder, int held,
                                                    Sums& sums) {
    const uint64_t x = ptx::describe_swizzled(ring.address());
    if constexpr (kFormat == DenseFormat::kBf16) {  // which the tensor cores read as it lies
      const uint64_t weights =
          ptx::describe_swizzled(weights_in<kFormat, kOctets>(ring.address(), warp / 4 * 4));
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::wgmma<kOctets>(sums, weights + 2 * i, x + 2 * i);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      release(held);
    } else {
      constexpr int kSteps = geometry_of(kFormat).depth / kStep;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {  // each is decoded while the one before it runs
        Operands a;
        decoder.decode(weights_in<kFormat, kOctets>(ring.address(), warp), kStrips * kRows * 128,
                       step, a);
#pragma unroll
        for (int i = 0; i < 8; ++i) ptx::pin(a[i / 4][i % 4]);
        ptx::wgmma_wait();
        pin(sums);
        if (decoder.rescales()) decoder.rescale(step, sums);
        pin(sums);
        ptx::wgmma_fence();
        const uint64_t b = x + step / 2 * (kOctets * kOctet * 128 / 16) + step % 2 * 4;
        ptx::wgmma<kOctets>(sums, a[0], b);
        ptx::wgmma<kOctets>(sums, a[1], b + 2);
        ptx::wgmma_commit();
        if (step == 0) release(held);
      }
    }
  }

  __device__ __forceinline__ void release(int stage) const {
    if (stage >= 0) p.pairs ? ring.release_to_pair(stage) : ring.release(stage);
  }

  static __device__ __forceinline__ void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) ptx::pin(sums[i / 4][i % 4]);
  }

  __device__ __forceinline__ void store(const Sink& sink, const Sums& total) const {
    float* own = turning + warp * kTurned * kOctetSums;
#pragma unroll
    for (int first = 0; first < kOctets; first += kTurned) {
#pragma unroll
      for (int j = 0; j < kTurned; ++j) lay_down(total[first + j], own + j * kOctetSums);
      __syncwarp();
      float4 fours[kTurned];
#pragma unroll
      for (int j = 0; j < kTurned; ++j) fours[j] = *own_four(own + j * kOctetSums);
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kTurned; ++j)
        sink.store(first + j, fours[j], p.problem.tokens, p.is_aligned);
    }
  }

  /// `earlier` counts only if this block has two segments. Each block adds up some of the octets.
  __device__ __forceinline__ void add_across_cluster(const Sink& sink, int rank,
                                                     const Sums& earlier, const Sums& sums) const {
    constexpr int kSegmentSums = kStrips * kOctets * kOctetSums;
    float* own = stages + warp * kOctets * kOctetSums;
    const bool has_two = p.own_segments == 2;
    ptx::sync_first<32 * kStrips>();  // nobody reads the ring any more
    if (has_two) {
#pragma unroll
      for (int j = 0; j < kOctets; ++j) lay_down(earlier[j], own + j * kOctetSums);
    }
#pragma unroll
    for (int j = 0; j < kOctets; ++j)
      lay_down(sums[j], own + (has_two ? kSegmentSums : 0) + j * kOctetSums);
    ptx::sync_cluster();

    constexpr int kTogether = 8;  // loads, whose latencies overlap
#pragma unroll 1
    for (int j = rank; j < kOctets; j += p.splits) {
      const uint32_t address = ptx::shared_address(own_four(own + j * kOctetSums));
      float4 total{};
#pragma unroll 1
      for (int first = 0; first < p.segments; first += kTogether) {
        float4 parts[kTogether] = {};
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (first + i >= p.segments) continue;
          parts[i] = has_two
                         ? ptx::load_from_block(address + i % 2 * kSegmentSums * 4, (first + i) / 2)
                         : ptx::load_from_block(address, first + i);
        }
#pragma unroll
        for (const float4& part : parts) total += part;
      }
      sink.store(j, total, p.problem.tokens, p.is_aligned);
    }
    ptx::outlive_cluster();
  }
};

/// Registers change hands by whole warp groups, so beside two of those the producer has idle peers.
constexpr int threads_for(int strips) { return strips == 8 ? 384 : 160; }

template <DenseFormat kFormat, int kStrips, int kOctets>
__global__ void __launch_bounds__(threads_for(kStrips), kStrips == 8 ? 1 : 2)
    tile_kernel(const __grid_constant__ TileParameters p) {
  extern __shared__ __align__(1024) char memory[];
  auto& barriers = *reinterpret_cast<TileRing::Barriers*>(memory);
  char* stages = memory + tile_fixed_bytes(kStrips, kOctets);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);  // now known to be uniform
  if (threadIdx.x == 32 * kStrips) {
    if (kFormat != DenseFormat::kCompressed) ptx::prefetch_map(&p.weights[0]);
    ptx::prefetch_map(&p.x);
  }
  const TileRing ring(barriers, stages, p.stages,
                      geometry_of(kFormat).stage_bytes(kStrips, kOctets));
  ring.init<ptx::BulkCopier>(p.pairs ? 2 * kStrips : kStrips);
  if (p.pairs) ptx::sync_cluster();

  if (warp >= kStrips) {
    if constexpr (kStrips == 8) ptx::give_up_registers<24>();
    if (warp == kStrips) Producer<kFormat, kStrips, kOctets>{p, ring}.produce();
  } else {
    if constexpr (kStrips == 8) ptx::claim_registers<240>();
    Consumer<kFormat, kStrips, kOctets>{p, ring, warp, reinterpret_cast<float*>(&barriers + 1),
                                        reinterpret_cast<float*>(stages)}
        .consume();
  }
}

TileParameters parameters_of(const Stream& stream, const DenseLaunch& launch,
                             const DenseProblem& problem) {
  TileParameters p{DenseParameters::of(problem, launch, stream.overlaps()),
                   TensorMap::of(problem.x, {2, problem.columns, problem.tokens, problem.groups},
                                 launch.octets * kOctet / (launch.pairs ? 2 : 1)),
                   {},
                   launch.stages,
                   launch.splits,
                   launch.segments / launch.splits,
                   launch.pairs};
  for (int i = 0; i < 2; ++i) {
    const DenseMatrix& weight = problem.parts[i].weight;
    if (weight.rows == 0 || launch.format == DenseFormat::kCompressed) continue;
    p.weights[i] = TensorMap::of(
        weight.values, {element_bytes(launch.format), problem.columns, weight.rows, problem.groups},
        launch.strips * geometry_of(launch.format).rows);
  }
  return p;
}

}  // namespace

void launch_tiles(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem) {
  using enum DenseFormat;
  const bool found = dispatch<kBf16, kF32, kFp8, kCompressed>(
      launch.format, [&]<auto kFormat> {
        return dispatch<4, 8>(launch.strips, [&]<int kStrips> {
          return dispatch<1, 2, 4, 8, 16, 20, 24>(launch.octets, [&]<int kOctets> {
            constexpr bool kExists =
                kOctets <= kFewOctets ? kStrips == 4
                                      : kFormat != kCompressed && (kStrips == 8 || kOctets <= 16);
            if constexpr (kExists) {
              stream.launch(tile_kernel<kFormat, kStrips, kOctets>,
                            {.x = launch.blocks,
                             .threads = threads_for(kStrips),
                             .shared_bytes = launch.shared_bytes,
                             .cluster = launch.pairs ? 2 : launch.splits},
                            parameters_of(stream, launch, problem));
            }
            return kExists;
          });
        });
      });
  if (!found) fail("linear", "the planned kernel does not exist");
}

}  // namespace mxfour::cuda
