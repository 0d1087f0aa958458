// A low-rank update as extra steps of K. After the weights, each slab of 16 ranks travels through
// the ring as one more stage: the factor's rows in FP32, and then the run's low-rank rows.
#pragma once

#include "cuda/experts/epilogues.cuh"
#include "cuda/experts/factor.cuh"

namespace mxfour::cuda {

template <int kItemTiles>
struct Expand {
  static constexpr int kOutputs = kItemTiles * tiles::kSide;
  static constexpr int kPitch = (kOutputs + 4) * 4;  // which spreads a warp's reads over the banks
  static constexpr int kRows = kSlabRanks * kPitch;
  static constexpr int kOctetBytes = kSlabGroups * Panel::kMatrixBytes;

  /// The producer's part.
  template <class Copier>
  static __device__ __forceinline__ void fill(Copier& copier, uint32_t stage,
                                              const Product& product, const Run& run,
                                              int first_tile, int slab) {
    const Factor& factor = product.factor;
    const int first = first_tile * tiles::kSide;
    const int bytes = min(kOutputs, factor.side - first) * 4;
    const int ranks = min(kSlabRanks, factor.rank - slab * kSlabRanks);
    const float* from = factor.row(run.expert, slab * kSlabRanks) + first;
#pragma unroll 1
    for (int i = 0; bytes > 0 && i < ranks; ++i, from += factor.side) {
      copier.copy(stage + i * kPitch, from, bytes);
    }
    copier.copy(stage + kRows, product.low.matrices(run, slab * kSlabGroups),
                run.octets * kOctetBytes);
  }

  /// A consumer warp's part. `place` counts the strips of the item.
  template <int kOctets>
  static __device__ __forceinline__ void add(uint32_t stage, const Factor& factor,
                                             const Strip& strip, int place, int slab,
                                             float (&sums)[kOctets][4]) {
    if (strip.index * 16 >= factor.side) return;
    const int lane = ptx::lane_id();
    const ExpandingFactor own(
        factor.rank - slab * kSlabRanks, strip.gain, [&](int rank, int column) {
          return from_bits(ptx::load_shared(stage + rank * kPitch +
                                            factor_column(factor, place * 16 + column) * 4));
        });
    const uint32_t rows =
        stage + kRows + lane / 8 * strip.run.octets * Panel::kMatrixBytes + lane % 8 * 16;
    constexpr int kBatch = kOctets < 4 ? kOctets : 4;  // independent chains between branches
#pragma unroll
    for (int first = 0; first < kOctets; first += kBatch) {
      if (first >= strip.run.octets) break;
#pragma unroll
      for (int j = first; j < first + kBatch; ++j) {  // sums past the run's end go unused
        uint32_t b[4];
        ptx::load_matrices<false>(rows + j * Panel::kMatrixBytes, b);
        own.multiply(b, sums[j]);
      }
    }
  }
};

}  // namespace mxfour::cuda
