// One chunk's products. The weights are the A operand and the tokens are N. Both instructions take
// the same 16 columns at a time in the same order, and give the same bits.
#pragma once

#include "cuda/dense/decoders.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace mxfour::cuda {

/// A stage with the weights of kStrips, as the warp of one of them sees it.
template <DenseFormat kFormat, int kStrips, int kOctets>
struct Stage {
  static constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  static constexpr int kSteps = kShape.depth / kStep;
  static constexpr int kWeightsAt = kShape.x_bytes();
  static constexpr int kStripBytes = kShape.strip_bytes() / (kShape.panels > 0 ? kShape.panels : 1);
  static constexpr int kPanelBytes = kStrips * kShape.rows * kShape.row_bytes;
  static constexpr int kXPanelBytes = kShape.tokens * 128;
  using Decoder = cuda::Decoder<kFormat, kShape.depth>;
  using Sums = float[kOctets][4];

  uint32_t address;
  int strip;

  __device__ __forceinline__ uint32_t weights(int index) const {
    return address + kWeightsAt + index * kStripBytes;
  }

  /// With mma.sync. There are two whole copies, since a branch between the steps would keep them
  /// from overlapping.
  __device__ __forceinline__ void multiply(Decoder& decoder, Sums& sums) const {
    decoder.rescales() ? multiply_steps<true>(decoder, sums) : multiply_steps<false>(decoder, sums);
  }

  /// With wgmma, by a warp group. The last products are still running on return. Those of the stage
  /// before are not, from the call of `when_earlier_are_done` on.
  template <class Callback>
  __device__ __forceinline__ void start(Decoder& decoder, Sums& sums,
                                        const Callback& when_earlier_are_done) const {
    if constexpr (is_plain(kFormat)) {  // which the tensor cores read as it lies
      const uint64_t a = ptx::describe_swizzled(weights(strip / 4 * 4));
      const uint64_t b = ptx::describe_swizzled(address);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        constexpr bool kTransposed = kFormat == DenseFormat::kTransposed;
        ptx::wgmma<kOctets, kTransposed>(sums,
                                         a + (kTransposed ? i * 128 : offset_of(i, kPanelBytes)),
                                         b + offset_of(i, kXPanelBytes));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      when_earlier_are_done();
    } else if (decoder.rescales()) {
      start_steps<true>(decoder, sums, when_earlier_are_done);
    } else {
      start_steps<false>(decoder, sums, when_earlier_are_done);
    }
  }

 private:
  /// What a descriptor moves by for the i-th 16 columns.
  static __device__ constexpr int offset_of(int i, int panel_bytes) {
    return i / 4 * panel_bytes / 16 + i % 4 * 2;
  }

  template <bool kRescales>
  __device__ __forceinline__ void multiply_steps(Decoder& decoder, Sums& sums) const {
    const uint32_t own = swizzled(address, ptx::lane_id() % 8, ptx::lane_id() / 8 * 16);
    Operands a[kSteps];
    decode_steps(decoder, weights(strip), kPanelBytes, 0, a);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kRescales) decoder.rescale(step, sums);
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        uint32_t b[4];
        ptx::load_matrices<false>(
            (own ^ step % 2 * 64) + step / 2 * kXPanelBytes + j * kOctet * 128, b);
        ptx::mma(sums[j], a[step][0], b[0], b[1]);
        ptx::mma(sums[j], a[step][1], b[2], b[3]);
      }
    }
  }

  /// Each half of the chunk is decoded while the half before it runs.
  template <bool kRescales, class Callback>
  __device__ __forceinline__ void start_steps(Decoder& decoder, Sums& sums,
                                              const Callback& when_earlier_are_done) const {
    constexpr int kHalf = kSteps / 2;
    const uint64_t b = ptx::describe_swizzled(address);
#pragma unroll
    for (int first = 0; first < kSteps; first += kHalf) {
      Operands a[kHalf];
      decode_steps(decoder, weights(strip), kPanelBytes, first, a);
#pragma unroll
      for (int i = 0; i < kHalf * 8; ++i) ptx::pin(a[i / 8][i / 4 % 2][i % 4]);
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        if (kRescales || i == 0) {
          ptx::wgmma_wait();
          ptx::pin(sums);
          if constexpr (kRescales) decoder.rescale(first + i, sums);
          ptx::pin(sums);
          ptx::wgmma_fence();
        }
        ptx::wgmma<kOctets>(sums, a[i][0], b + offset_of(2 * (first + i), kXPanelBytes));
        ptx::wgmma<kOctets>(sums, a[i][1], b + offset_of(2 * (first + i) + 1, kXPanelBytes));
        if (kRescales || i + 1 == kHalf) ptx::wgmma_commit();
      }
      if (first == 0) when_earlier_are_done();
    }
  }
};

}  // namespace mxfour::cuda
