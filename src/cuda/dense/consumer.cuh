// The tile kernel's warps that multiply, one for each strip.
#pragma once

#include "cuda/dense/sink.cuh"
#include "cuda/dense/tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace mxfour::cuda {

template <DenseFormat kFormat, int kStrips, int kOctets>
struct TileConsumer {
  static constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  static constexpr int kRows = kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kStride = kShape.sums_stride(kStrips);
  static constexpr int kLanes = kStrips * kRows / 4;  // for a token's outputs
  static constexpr bool kIsFew = kOctets <= kFewOctets;
  using Sums = float[kOctets][4];

  const TileParameters& p;
  Ring ring;
  int warp;
  float* stages;   // the ring's memory
  uint32_t boxes;  // and what follows it

  __device__ __forceinline__ void consume() {
    const Share share(p);
    ptx::follow_previous_kernel();
    uint32_t item = share.first_item;
    do {
      const Items::Place place = p.dense.items.at(item);
      const Strip tile{p.dense.problem.parts[place.part], place.group, place.tile * kStrips * kRows,
                       place.batch * kTokens};
      const Strip strip{tile.part, tile.group, tile.first_row + warp * kRows, tile.first_token};
      const auto sink_of = [&] { return Sink(tile, threadIdx.x % kLanes * 4, p.dense.has_vectors); };
      Sums earlier = {};
      Sums sums;
      if constexpr (kIsFew) {  // with registers to spare, and no time
        const Sink sink = sink_of();
        sum_segments(strip, share.rank, earlier, sums);
        return add_and_store(sink, tile, share.rank, earlier, sums);
      } else {
        const float2 bias = bias_of(strip);
        sum_segments(strip, share.rank, earlier, sums);
        if (kFormat == DenseFormat::kF32 || !p.stores_boxes)
          return add_and_store(sink_of(), tile, share.rank, earlier, sums);
        store_box(strip, &p.outs[place.part], bias, sums);
      }
    } while ((item += gridDim.x) < p.dense.items.count());
    ptx::wait_for_box_reads();
    if (p.pairs) ptx::outlive_cluster();
  }

  /// Leaves the total in `sums`. In a cluster they get the last segment alone, and `earlier` the one
  /// before it.
  __device__ __forceinline__ void sum_segments(const Strip& strip, int rank, Sums& earlier,
                                               Sums& sums) {
    int segment = rank * p.own_segments;
    const int end = segment + p.own_segments;
    Decoder<kFormat> decoder(strip, p.dense.start_of(segment, kDepth));
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int i = 0; i < kOctets * 4; ++i) sums[i / 4][i % 4] = 0;
      sum_segment(decoder, p.dense.start_of(segment, kDepth), p.dense.start_of(segment + 1, kDepth), sums);
      decoder.finish(sums);
      if (++segment == end) break;
      add(earlier, sums);
    }
    if (p.splits == 1) add(sums, earlier);
  }

  __device__ __forceinline__ void sum_segment(Decoder<kFormat>& decoder, int first, int last,
                                              Sums& sums) {
    if constexpr (kIsFew) {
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
      constexpr int kSteps = kDepth / kStep;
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

  static __device__ __forceinline__ void add(Sums& to, const Sums& more) {
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) to[i / 4][i % 4] += more[i / 4][i % 4];
  }

  /// Of the two rows that a lane sums.
  static __device__ __forceinline__ float2 bias_of(const Strip& strip) {
    const int row = strip.first_row + ptx::lane_id() / 4;
    const int last = strip.part.weight.rows - 1;
    return {strip.part.bias_at(strip.group, min(row, last)),
            strip.part.bias_at(strip.group, min(row + 8, last))};
  }

  /// A warp group's outputs become a panel, which the copy engine writes during the next item.
  __device__ __forceinline__ void store_box(const Strip& strip, const TensorMap* map, float2 bias,
                                            const Sums& sums) const {
    const int lane = ptx::lane_id();
    const uint32_t panel = boxes + warp / 4 * kTokens * 128;
    ptx::wait_for_box_reads();
    ptx::sync_group(warp / 4);
#pragma unroll
    for (int j = 0; j < kOctets; j += 2) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two = sums[j + i / 2] + i % 2 * 2;
        const float own = i % 2 == 0 ? bias.x : bias.y;
        pairs[i] = pack_bf16(two[0] + own, two[1] + own);
      }
      ptx::store_transposed(
          panel + j * kOctet * 128 + swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2), pairs);
    }
    ptx::publish_to_copy_engine();
    ptx::sync_group(warp / 4);
    if (threadIdx.x % 128 == 0) ptx::store_box(map, {strip.first_row, strip.first_token, strip.group}, panel);
  }

  /// The block's last act, since the sums overwrite the ring. Each block of a cluster adds up some
  /// of the tokens.
  __device__ __forceinline__ void add_and_store(const Sink& sink, const Strip& tile, int rank,
                                                const Sums& earlier, const Sums& sums) const {
    const bool has_two = p.splits > 1 && p.own_segments == 2;
    const int tokens = min(kTokens, p.dense.problem.tokens - tile.first_token);
    const float* own = stages + threadIdx.x % kLanes * 4;
    constexpr int kAtOnce = 32 * kStrips / kLanes;  // tokens
    ptx::sync_first<32 * kStrips>();
    if (has_two) lay_down<kRows, kStride>(earlier, stages + warp * kRows);
    lay_down<kRows, kStride>(sums, stages + (has_two ? kTokens * kStride : 0) + warp * kRows);
    if (p.splits == 1) {
      ptx::sync_first<32 * kStrips>();
#pragma unroll 2
      for (int token = threadIdx.x / kLanes; token < tokens; token += kAtOnce)
        sink.store(token, *reinterpret_cast<const float4*>(own + token * kStride));
    } else {
      ptx::sync_cluster();
      add_across_cluster(sink, ptx::shared_address(own), rank + threadIdx.x / kLanes * p.splits,
                         kAtOnce * p.splits, tokens, has_two);
    }
    if (p.splits > 1 || p.pairs) ptx::outlive_cluster();
  }

  /// For tokens `first`, `first + step`, ..., with several loads in flight.
  __device__ __forceinline__ void add_across_cluster(const Sink& sink, uint32_t own, int first,
                                                     int step, int tokens, bool has_two) const {
    constexpr int kSome = kIsFew ? 1 : 4;  // tokens
    constexpr int kParts = kIsFew ? 8 : 4;
    const int segments = p.dense.segments;
#pragma unroll 1
    for (; first < tokens; first += kSome * step) {
      float4 totals[kSome] = {};
#pragma unroll 1
      for (int segment = 0; segment < segments; segment += kParts) {
        float4 parts[kSome][kParts] = {};
#pragma unroll
        for (int i = 0; i < kSome * kParts; ++i) {
          const int token = first + i / kParts * step;
          const int at = segment + i % kParts;
          if (token >= tokens || at >= segments) continue;
          parts[i / kParts][i % kParts] = ptx::load_from_block(
              own + (token + (has_two ? i % 2 * kTokens : 0)) * kStride * 4, has_two ? at / 2 : at);
        }
#pragma unroll
        for (int i = 0; i < kSome * kParts; ++i) totals[i / kParts] += parts[i / kParts][i % kParts];
      }
#pragma unroll
      for (int i = 0; i < kSome; ++i) {
        if (first + i * step < tokens) sink.store(first + i * step, totals[i]);
      }
    }
  }
};

}  // namespace mxfour::cuda
