// The warps that decode and multiply. The weights are the A operand and the rows are N.
#pragma once

#include "cuda/experts/decode.cuh"
#include "cuda/experts/stage.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace mxfour::cuda {

template <Kernel kKernel, class Epilogue>
struct Consumer {
  static constexpr KernelShape kShape = shape_of(kKernel);
  static constexpr bool kWgmma = kShape.wgmma;
  static constexpr bool kFew = kShape.is_for_few();
  static constexpr int kGroups = kShape.groups;
  static constexpr int kThreads = kShape.consumers();
  static constexpr int kTiles = kShape.tiles_per_group;
  static constexpr int kMaxOctets = kShape.octets;
  static constexpr int kStageBytes = kShape.stage_bytes;
  static_assert(kShape.depth(kMaxOctets) >= 1 && (!kWgmma || kTiles == 1));

  using Decoder = cuda::Decoder<Epilogue::kBackward>;
  using Layout = StageLayout<kShape.tiles(), Epilogue::kBackward>;
  using Sums = float[kTiles][kMaxOctets][4];

  const ProductParameters<Epilogue>& p;
  Shared<kMaxOctets>& shared;
  Ring ring;
  int group;
  int warp;  // within the group

  __device__ __forceinline__ void consume() {
    while (true) {
      ring.wait();
      const Item item = shared.items[ring.stage()];
      const int octets = item.run.octets;
      if (octets == 0) return;

      Strip strips[kTiles];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        strips[t] = strip_of(item, item.first_tile + t * kGroups + group);
      }

      Sums sums = {};
      const bool idle = kGroups > 1 && !strips[0].exists;
      if (item.scaling.wide != 0) {
        accumulate_wide(octets, sums);
      } else {
        accumulate_any(octets, sums, idle);
      }
      add_update(strips, sums);
      finish<kThreads>(p.epilogue, strips, sums, shared.maxima);
      if (std::is_same_v<Epilogue, GateUp> && p.product.relay.finished != nullptr) {
        ptx::sync_first<kThreads>();
        if (threadIdx.x == 0) ptx::count_up(p.product.relay.finished + item.run_index);
      }
    }
  }

  __device__ __forceinline__ Strip strip_of(const Item& item, int tile) const {
    const int index = tile * tiles::kStrips + warp;
    return {.run = item.run,
            .rows = p.product.schedule.rows + int64_t{item.run.first_octet} * kOctet,
            .gain = item.scaling.gain,
            .index = index,
            .bias = load_bias(p.epilogue, item.run.expert, index),
            .exists = tile < p.out_tiles};
  }

  __device__ __forceinline__ void add_update(const Strip (&strips)[kTiles], Sums& sums) {
    using Stage = Expand<kShape.tiles()>;
    static_assert(Stage::kRows + kMaxOctets * Stage::kOctetBytes <= kStageBytes);
#pragma unroll 1
    for (int slab = 0; slab * kSlabRanks < p.product.factor.rank; ++slab) {
      ring.wait();
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const int place = (t * kGroups + group) * tiles::kStrips + warp;
        Stage::add(ring.address(), p.product.factor, strips[t], place, slab, sums[t]);
      }
      ring.release();
    }
  }

  /// Each run length has its own loop, so no tensor-core time goes to padding beyond an octet.
  template <int kLow = 1, int kHigh = kMaxOctets>
  __device__ __forceinline__ void accumulate_any(int octets, Sums& sums, bool idle) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    if constexpr (kLow == kHigh) {
      accumulate<kLow>(sums, idle);
    } else if (octets <= kMiddle) {
      accumulate_any<kLow, kMiddle>(octets, sums, idle);
    } else {
      accumulate_any<kMiddle + 1, kHigh>(octets, sums, idle);
    }
  }

  /// Such matrices are rare, so one plain loop serves all lengths.
  __device__ __forceinline__ void accumulate_wide(int octets, Sums& sums) {
    const int depth = shape_of(kKernel).depth(octets);
#pragma unroll 1
    for (int left = p.chunks; left > 0; left -= depth) {
      ring.wait();
#pragma unroll 1
      for (int i = 0; i < min(left, depth); ++i) multiply_as_warp<true>(sums, octets, {depth}, i);
      ring.release();
    }
  }

  template <int kOctets>
  __device__ __forceinline__ void accumulate(Sums& sums, bool idle) {
    constexpr int kDepth = shape_of(kKernel).depth(kOctets);
#pragma unroll 1
    for (int left = p.chunks; left > 0; left -= kDepth) {
      ring.wait();
      if (!idle) multiply_stage<kOctets, kDepth>(sums, min(left, kDepth));
      ring.release();
    }
  }

  template <int kOctets, int kDepth>
  __device__ __forceinline__ void multiply_stage(Sums& sums, int chunks) const {
    if constexpr (kWgmma && kFew) {
      if (chunks == kDepth) return multiply_in_halves<kOctets, kDepth, kDepth>(sums[0], 0);
#pragma unroll 1
      for (int i = 0; i < chunks; ++i) multiply_in_halves<kOctets, kDepth, 1>(sums[0], i);
    } else if constexpr (kWgmma) {
      multiply_as_group<kOctets, kDepth>(sums[0], chunks);
    } else if (kFew && chunks == kDepth) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) multiply_as_warp<false>(sums, kOctets, {kDepth}, i);
    } else {
#pragma unroll 1
      for (int i = 0; i < chunks; ++i) multiply_as_warp<false>(sums, kOctets, {kDepth}, i);
    }
  }

  /// kChunks with short wgmmas: half of one is decoded while the half before it runs. Across a
  /// loop's end, ptxas would serialise them.
  template <int kOctets, int kDepth, int kChunks>
  __device__ __forceinline__ void multiply_in_halves(float (&sums)[kMaxOctets][4],
                                                     int first) const {
    constexpr Layout kLayout{kDepth};
    constexpr int kStepBytes = 2 * kOctets * Panel::kMatrixBytes;
    const Decoder decoder(warp);
    const uint32_t weights = ring.address() + kLayout.tile(group, first);
    const uint64_t b =
        ptx::describe(ring.address() + kLayout.rows() + 4 * first * kStepBytes, kStepBytes / 2);
    auto packed = decoder.load(weights);
#pragma unroll
    for (int step = 0; step < 4 * kChunks; step += 2) {
      if (step >= 4) ptx::wgmma_wait<1>();
      uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) decoder.template decode<false>(packed, step % 4 + i, a[i]);
      ptx::pin(a);
      if (step % 4 == 2 && step / 4 + 1 < kChunks)
        packed = decoder.load(weights + kLayout.tile(0, step / 4 + 1));
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::wgmma<kOctets>(sums, a[i], b + (step + i) * kStepBytes / 16);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait();
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) ptx::pin(sums[i / 4][i % 4]);
  }

  /// A stage with wgmma. A group waits for each chunk's result: meanwhile the others decode, and
  /// while it decodes they keep the tensor cores busy.
  template <int kOctets, int kDepth>
  __device__ __forceinline__ void multiply_as_group(float (&sums)[kMaxOctets][4],
                                                    int chunks) const {
    constexpr Layout kLayout{kDepth};
    constexpr int kStepBytes = 2 * kOctets * Panel::kMatrixBytes;
    // Each chunk loads the next one's bytes. After the last they go unused, but lie in the stage.
    static_assert(kLayout.tile(kGroups - 1, kDepth) + tiles::kBytes <= kStageBytes);

    const Decoder decoder(warp);
    uint32_t weights = ring.address() + kLayout.tile(group, 0);
    uint64_t b = ptx::describe(ring.address() + kLayout.rows(), kStepBytes / 2);
    auto packed = decoder.load(weights);
#pragma unroll 1
    do {
      Fragments a;
      decoder.template decode<false>(packed, a);
      ptx::pin(a);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        ptx::wgmma<kOctets>(sums, a[step], b);
        b += kStepBytes / 16;
      }
      ptx::wgmma_commit();
      packed = decoder.load(weights += kLayout.tile(0, 1));
      ptx::wgmma_wait();
#pragma unroll
      for (int i = 0; i < kOctets * 4; ++i) ptx::pin(sums[i / 4][i % 4]);
    } while (--chunks > 0);
  }

  /// One chunk with mma.sync. A tile past the matrix's edge decodes leftovers into unused sums.
  template <bool kWide>
  __device__ __forceinline__ void multiply_as_warp(Sums& sums, int octets, Layout layout,
                                                   int chunk) const {
    const int column_bytes = octets * Panel::kMatrixBytes;  // eight columns of the run
    const Decoder decoder(warp);
    Fragments a[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const uint32_t tile = ring.address() + layout.tile(t * kGroups + group, chunk);
      decoder.template decode<kWide>(decoder.load(tile), a[t]);
    }
    const int lane = ptx::lane_id();
    const uint32_t rows =
        ring.address() + layout.rows() + (chunk * 8 + lane / 8) * column_bytes + lane % 8 * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < kMaxOctets; ++j) {
        if (j >= octets) break;
        uint32_t b[4];
        ptx::load_matrices<false>(rows + half * 4 * column_bytes + j * Panel::kMatrixBytes, b);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          ptx::mma(sums[t][j], a[t][2 * half], b[0], b[1]);
          ptx::mma(sums[t][j], a[t][2 * half + 1], b[2], b[3]);
        }
      }
    }
  }
};

}  // namespace mxfour::cuda
