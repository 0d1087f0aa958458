// The tile kernel's warps that multiply, one for each strip.
#pragma once

#include "cuda/dense/earlier.cuh"
#include "cuda/dense/exchange.cuh"

namespace mxfour::cuda {

template <DenseFormat kFormat, int kStrips, int kOctets>
struct TileConsumer {
  static constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  static constexpr int kRows = kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kDepth = kShape.depth;
  static constexpr bool kIsFew = kOctets <= kFewOctets;
  static constexpr bool kIsWide = kOctets == kWideOctets;
  static constexpr bool kIsTurned = kFormat == DenseFormat::kTurned;
  static constexpr int kSent = exchanged_octets(kFormat, kOctets);
  using Stage = cuda::Stage<kFormat, kStrips, kOctets>;
  using Sums = Stage::Sums;
  using Decoder = Stage::Decoder;
  using Earlier = cuda::Earlier<kOctets>;

  const TileParameters& p;
  Ring ring;
  int team;
  int warp;           // within it
  uint32_t barriers;  // of the inbox
  uint32_t room;      // for the inbox or the boxes

  __device__ __forceinline__ void consume(const Share& share) {
    ptx::follow_previous_kernel();
    if constexpr (kIsFew) {
      consume_few(share);
    } else {
      consume_many(share);
    }
  }

  __device__ __forceinline__ Strip strip_at(Items::Place place) const {
    return {p.dense.problem.parts[place.part], place.group, (place.tile * kStrips + warp) * kRows,
            place.batch * kTokens};
  }

  /// One segment of one item. There are registers to spare and no time, so all that the end needs
  /// is made ready while the first weights are on their way.
  __device__ __forceinline__ void consume_few(const Share& share) {
    const Strip strip = strip_at(p.dense.items.at(share.first_item));
    const int first = p.dense.start_of(share.first_segment, kDepth);
    Decoder decoder(strip, first);
    const Sink<kRows, kOctets> sink(p.dense, strip, bias_of(strip));
    const Exchange<kOctets> exchange(p, room, barriers, share.rank, warp, p.dense.segments);
    const int bytes_due = ptx::uniform(exchange.bytes_due(1));
    if (p.splits > 1) ptx::wait_for_cluster();

    Sums sums;
    sum_segment(decoder, first, p.dense.start_of(share.first_segment + 1, kDepth), sums);
    if (p.dense.segments == 1) {
      float4 totals[kOctets];
#pragma unroll
      for (int j = 0; j < kOctets; ++j) totals[j] = four_of(sums[j]);
      return sink.store(0, 1, totals);
    }
    exchange.send(share.first_segment, sums);
    exchange.close(bytes_due);
    constexpr int kSlots = kOctets > 2 ? 2 : kOctets;  // at a time
    store_own<kSlots>(exchange, sink, team, p.teams);
  }

  __device__ __forceinline__ void consume_many(const Share& share) {
    uint32_t item = share.first_item;
    do {
      const Items::Place place = p.dense.items.at(item);
      const Strip strip = strip_at(place);
      // A wide tile has no registers to hold it in meanwhile.
      float2 bias = kIsTurned || kIsWide ? float2{} : bias_of(strip);
      Earlier earlier(room + warp * Earlier::kWarpBytes);
      Sums sums;
      sum_segments(strip, share.first_segment, earlier, sums);
      if (kIsWide) bias = bias_of(strip);
      if constexpr (kIsTurned) {
        store_rows(strip, sums, p.dense.problem.tokens);
      } else if (kFormat == DenseFormat::kF32 || p.way_out == WayOut::kExchange) {
        return exchange_and_store(share, strip, bias, earlier, sums);
      } else if (!is_plain(kFormat) || p.way_out == WayOut::kBoxes) {
        store_box(strip, &p.outs[place.part], bias, sums);
      } else {
        store_floats(strip, bias, sums, p.dense.problem.tokens);
      }
    } while (kStrips == 8 && (item += gridDim.y) < p.dense.items.count());
    ptx::wait_for_box_reads();
  }

  /// Leaves the total in `sums`. In a cluster they get the last segment alone, and `earlier` the
  /// one before it.
  __device__ __forceinline__ void sum_segments(const Strip& strip, int segment, Earlier& earlier,
                                               Sums& sums) {
    const int end = segment + p.own_segments;
    Decoder decoder(strip, p.dense.start_of(segment, kDepth));
#pragma unroll 1
    while (true) {
      sum_segment(decoder, p.dense.start_of(segment, kDepth), p.dense.start_of(segment + 1, kDepth),
                  sums);
      if (++segment == end) break;
      earlier.add(sums, segment == 1);
    }
    if (p.splits == 1 && end > 1) earlier.add_to(sums);
  }

  __device__ __forceinline__ void sum_segment(Decoder& decoder, int first, int last, Sums& sums) {
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) sums[i / 4][i % 4] = 0;
    int held = -1;  // the stage that the tensor cores may still be reading
    const auto release_held = [&] {
      if (held >= 0) ring.release(held);
    };
    ptx::pin(sums);
#pragma unroll 1
    for (int chunk = first; chunk < last; ++chunk) {
      decoder.begin(chunk);
      ring.wait();
      const Stage stage{ring.address(), warp};
      if constexpr (kOctets == 1 || (kIsFew && kFormat == DenseFormat::kF32)) {
        stage.multiply(decoder, sums);
        ring.release();
      } else if constexpr (kIsFew) {  // the ring is short, and it is memory that we wait for
        stage.start(decoder, sums, [] {});
        ptx::wgmma_wait();
        ptx::pin(sums);
        ring.release();
      } else {
        stage.start(decoder, sums, release_held);
        held = ring.leave();
      }
    }
    if constexpr (!kIsFew) {
      ptx::wgmma_wait();
      ptx::pin(sums);
      release_held();
    }
    decoder.finish(sums);
  }

  /// A warp group's outputs become a panel, which the copy engine writes during the next item.
  __device__ __forceinline__ void store_box(const Strip& strip, const TensorMap* map, float2 bias,
                                            const Sums& sums) const {
    const int lane = ptx::lane_id();
    const uint32_t panel = room + warp / 4 * kTokens * 128;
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
          swizzled(panel, lane / 16 * 8 + lane % 8, warp % 4 * 32 + lane / 8 % 2 * 16) +
              j * kOctet * 128,
          pairs);
    }
    ptx::publish_to_copy_engine();
    ptx::sync_group(warp / 4);
    if (threadIdx.x % 128 == 0)
      ptx::store_box(map, {strip.first_row, strip.first_token, strip.group}, panel);
  }

  /// Eight lanes' outputs of a token fill a sector.
  static __device__ __forceinline__ void store_floats(const Strip& strip, float2 bias,
                                                      const Sums& sums, int all_tokens) {
    const int row = strip.first_row + ptx::lane_id() / 4;
    const int token = strip.first_token + ptx::lane_id() % 4 * 2;
    const int tokens = all_tokens - token;
    const int64_t stride = strip.part.out.row_stride / 4;
    const bool has_rows[] = {row < strip.part.weight.rows, row + 8 < strip.part.weight.rows};
    float* out = strip.part.out.row<float>(strip.group, token) + row;
#pragma unroll
    for (int j = 0; j < kOctets; ++j, out += kOctet * stride) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (has_rows[i / 2] && j * kOctet + i % 2 < tokens)
          out[i % 2 * stride + i / 2 * 8] = sums[j][i] + (i < 2 ? bias.x : bias.y);
      }
    }
  }

  /// A strip is tokens here. Neighbours trade pairs, so that four lanes fill a sector.
  static __device__ __forceinline__ void store_rows(const Strip& strip, const Sums& sums,
                                                    int outputs) {
    const int c = ptx::lane_id() % 4;
    const int token = strip.first_row + ptx::lane_id() / 4;
#pragma unroll
    for (int j = 0; j < kOctets; j += 2) {
      const int first = strip.first_token + j * kOctet;
      float bias[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bias[i] = strip.part.bias_at(0, min(first + i / 2 * kOctet + 2 * c + i % 2, outputs - 1));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t left = pack_bf16(sums[j][i] + bias[0], sums[j][i + 1] + bias[1]);
        const uint32_t right = pack_bf16(sums[j + 1][i] + bias[2], sums[j + 1][i + 1] + bias[3]);
        const uint32_t traded = __shfl_xor_sync(~0U, c % 2 == 0 ? right : left, 1);
        const int output = first + c % 2 * kOctet + c / 2 * 4;
        if (token + 4 * i < strip.part.weight.rows && output < outputs) {
          *reinterpret_cast<uint2*>(strip.part.out.row<Bf16>(0, token + 4 * i) + output) =
              c % 2 == 0 ? uint2{left, traded} : uint2{traded, right};
        }
      }
    }
  }

  /// The block's last act, since the inbox overwrites the ring.
  __device__ __forceinline__ void exchange_and_store(const Share& share, const Strip& strip,
                                                     float2 bias, const Earlier& earlier,
                                                     const Sums& sums) const {
    const bool is_split = p.splits > 1;
    const bool has_two = !kIsWide && is_split && p.own_segments == 2;
    if (is_split) ptx::arrive_in_cluster();
    const Exchange<kSent> exchange(p, room, barriers, share.rank, warp,
                                   is_split ? p.dense.segments : 1);
    const auto send = [&](int part, const Sums& own) {
      float sent[kSent][4];
#pragma unroll
      for (int i = 0; i < 4 * kSent; ++i)
        sent[i / 4][i % 4] = kSent < kOctets ? own[i / 2][i % 2] : own[i / 4][i % 4];
      exchange.send(part, sent);
    };
    is_split ? ptx::wait_for_cluster() : ptx::sync_first<32 * kStrips>();
    if constexpr (!kIsWide) {
      if (has_two) send(share.first_segment, earlier.held);
    }
    send(share.first_segment + (has_two ? 1 : 0), sums);
    exchange.close(exchange.bytes_due(p.own_segments));

    store_own<4>(exchange, Sink<kRows, kOctets>(p.dense, strip, bias), 0, 1);
  }

  /// Slots `first`, `first + step` and so on, kSlots at a time.
  template <int kSlots>
  __device__ __forceinline__ void store_own(const Exchange<kSent>& exchange,
                                            const Sink<kRows, kOctets>& sink, int first,
                                            int step) const {
    constexpr int kTogether = kOctets / kSent;
#pragma unroll 1
    for (; exchange.octet_in(first) < kSent; first += kSlots * step) {
      float4 totals[kSlots];
      exchange.add(first, step, totals);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        sink.store(kTogether * exchange.octet_in(first) + i, kTogether * step * p.splits, totals);
#pragma unroll
        for (float4& total : totals) total = {total.z, total.w};
      }
    }
  }
};

}  // namespace mxfour::cuda
