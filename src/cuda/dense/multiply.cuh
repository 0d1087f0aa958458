// One chunk of a strip with mma.sync. The weights are the A operand and the tokens are N.
#pragma once

#include "cuda/dense/decoders.cuh"

namespace mxfour::cuda {

template <bool kRescales, int kSteps, int kOctets, class Decoder>
__device__ __forceinline__ void multiply_steps(Decoder& decoder, const Operands (&a)[kSteps],
                                               uint32_t x, float (&sums)[kOctets][4]) {
  const uint32_t own = swizzled(x, ptx::lane_id() % 8, ptx::lane_id() / 8 * 16);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if constexpr (kRescales) decoder.rescale(step, sums);
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      uint32_t b[4];
      ptx::load_matrices<false>(
          (own ^ step % 2 * 64) + (step / 2 * kOctets + j) * kOctet * 128,
          b);
      ptx::mma(sums[j], a[step][0], b[0], b[1]);
      ptx::mma(sums[j], a[step][1], b[2], b[3]);
    }
  }
}

/// The address of a strip's weights within a stage.
template <DenseFormat kFormat, int kOctets>
__device__ __forceinline__ uint32_t weights_in(uint32_t stage, int strip) {
  constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  return stage + kShape.x_bytes() + strip * (kShape.strip_bytes() / max(kShape.panels, 1));
}

/// `strip` is one of the stage's kStrips.
template <int kStrips, DenseFormat kFormat, int kOctets>
__device__ __forceinline__ void multiply_as_warp(Decoder<kFormat>& decoder, uint32_t stage,
                                                 int strip, float (&sums)[kOctets][4]) {
  constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  constexpr int kSteps = kShape.depth / kStep;
  const uint32_t weights = weights_in<kFormat, kOctets>(stage, strip);
  Operands a[kSteps];
  if constexpr (kFormat == DenseFormat::kCompressed) {
    decoder.decode_chunk(weights, a);
    multiply_steps<false>(decoder, a, stage, sums);
  } else {
    // Two whole copies, since a branch between the steps would keep them from overlapping.
    const auto run = [&]<bool kRescales> {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        decoder.decode(weights, kStrips * kShape.rows * 128, step, a[step]);
      multiply_steps<kRescales>(decoder, a, stage, sums);
    };
    decoder.rescales() ? run.template operator()<true>() : run.template operator()<false>();
  }
}

}  // namespace mxfour::cuda
