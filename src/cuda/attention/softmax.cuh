// The online softmax on a warp's accumulators: lane 4g + c has rows g and g + 8.
//
// The values get an octet of ones beside them, so a row's total is one more output of the same
// product. It sums the rounded weights, in an order that no kernel chooses.
#pragma once

#include "cuda/attention/head.cuh"

namespace mxfour::cuda {

constexpr uint32_t kOnes = 0x3F803F80;

/// A persistent block's item in a round. The work is sorted by length, and going back and forth
/// through the blocks evens it out.
__device__ __forceinline__ uint32_t back_and_forth(int round) {
  return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

/// Hides the keys that a row at `positions` does not see.
template <int kOctets>
__device__ __forceinline__ void mask(float (&scores)[kOctets][4], int first_key,
                                     const int (&positions)[2], int window) {
  // A bit for each of the lane's own keys before `end`.
  const auto before = [own = first_key + ptx::lane_id() % 4 * 2](int end) {
    const int ahead = max(end, own) - own;
    return __funnelshift_lc(~0U, 0, ahead / 8 * 2 + min(ahead % 8, 2));
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t seen = before(positions[half] + 1) & ~before(positions[half] + 1 - window);
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      if ((seen & 1U << i) == 0) scores[i / 2][2 * half + i % 2] = -INFINITY;
    }
  }
}

template <int kOctets>
__device__ __forceinline__ float largest_of(const float (&scores)[kOctets][4], int half) {
  float even = scores[0][2 * half];
  float odd = scores[0][2 * half + 1];
#pragma unroll
  for (int j = 1; j < kOctets; ++j) {
    even = fmaxf(even, scores[j][2 * half]);
    odd = fmaxf(odd, scores[j][2 * half + 1]);
  }
  even = fmaxf(even, odd);
  even = fmaxf(even, __shfl_xor_sync(~0U, even, 1));
  return fmaxf(even, __shfl_xor_sync(~0U, even, 2));
}

/// Takes a tile's largest score into `largest`. Returns the factor for the earlier sums, which is
/// exactly 1 if that stays.
__device__ __forceinline__ float raise(float& largest, float top, float scale) {
  const float before = largest;
  largest = fmaxf(before, top * scale);
  return two_to(before - largest);
}

/// Turns a half's scores into weights.
template <int kOctets>
__device__ __forceinline__ void weigh(float (&scores)[kOctets][4], int half, float scale,
                                      float largest) {
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    float& score = scores[i / 2][2 * half + i % 2];
    score = two_to(fmaf(score, scale, -largest));
  }
}

/// Both, for a warp that has a whole tile.
template <int kOctets>
__device__ __forceinline__ void softmax(float (&scores)[kOctets][4], float scale,
                                        float (&largest)[2], float (&factors)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    factors[half] = raise(largest[half], largest_of(scores, half), scale);
#pragma unroll
  for (int half = 0; half < 2; ++half) weigh(scores, half, scale, largest[half]);
}

/// Sixteen keys' weights as an A operand.
template <int kOctets>
__device__ __forceinline__ void pack_weights(const float (&scores)[kOctets][4], int step,
                                             uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = scores[2 * step + i / 2] + i % 2 * 2;
    a[i] = pack_bf16(pair[0], pair[1]);
  }
}

/// Two rows' largest scores and sums. The last octet has their totals.
template <int kOctets>
struct Running {
  float largest[2];
  float sums[kOctets + 1][4];

  __device__ __forceinline__ Running() { clear(); }

  __device__ __forceinline__ void clear() {
    largest[0] = largest[1] = kNoScore;
#pragma unroll
    for (int i = 0; i < 4 * (kOctets + 1); ++i) sums[i / 4][i % 4] = 0;
  }

  __device__ __forceinline__ void rescale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 4 * (kOctets + 1); ++i) sums[i / 4][i % 4] *= factors[i / 2 % 2];
  }

  /// Joins the spans before this one.
  __device__ __forceinline__ void follow(const Running& earlier) {
    const Merge merges[] = {{earlier.largest[0], largest[0]}, {earlier.largest[1], largest[1]}};
#pragma unroll
    for (int i = 0; i < 4 * (kOctets + 1); ++i)
      sums[i / 4][i % 4] = merges[i / 2 % 2](earlier.sums[i / 4][i % 4], sums[i / 4][i % 4]);
    largest[0] = merges[0].largest;
    largest[1] = merges[1].largest;
  }

  __device__ __forceinline__ float total(int half) const { return sums[kOctets][2 * half]; }

  /// Writes a half's result.
  __device__ __forceinline__ void close(int half, float sink, Bf16* out) const {
    const float factor = closing_factor(largest[half], total(half), sink);
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      reinterpret_cast<uint32_t*>(out)[4 * j + ptx::lane_id() % 4] =
          pack_bf16(sums[j][2 * half] * factor, sums[j][2 * half + 1] * factor);
    }
  }
};

/// scores += queries . keys with mma.sync. `keys` is where the first of them lies.
template <int kSize, int kOctets>
__device__ __forceinline__ void score(const Head<kSize> (&queries)[2], uint32_t keys,
                                      float (&scores)[kOctets][4]) {
#pragma unroll
  for (int first = 0; first < kSize / 8; first += 4) {
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      uint32_t b[4];
      ptx::load_matrices<false>(keys + PageLayout<kSize>::key(8 * j, first) + ptx::lane_id() * 16,
                                b);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t a[] = {queries[0].pairs[first + i], queries[1].pairs[first + i],
                              queries[0].pairs[first + i + 1], queries[1].pairs[first + i + 1]};
        ptx::mma(scores[j], a, b[i], b[i + 1]);
      }
    }
  }
}

/// sums += one page's weights . its values, with mma.sync. `values` is their first octet's place.
template <int kSize, int kOctets>
__device__ __forceinline__ void add_page(const uint32_t (&weights)[2][4], uint32_t values,
                                         float (&sums)[kOctets][4]) {
#pragma unroll
  for (int j = 0; j < kOctets; ++j) {
    uint32_t b[] = {kOnes, kOnes, kOnes, kOnes};
    if (j < kOctets - 1)
      ptx::load_matrices<true>(values + PageLayout<kSize>::value(ptx::lane_id(), j), b);
    ptx::mma(sums[j], weights[0], b[0], b[1]);
    ptx::mma(sums[j], weights[1], b[2], b[3]);
  }
}

}  // namespace mxfour::cuda
