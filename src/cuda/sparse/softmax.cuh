// The softmax over one tile of keys, whose order of operations all the kernels share.
#pragma once

#include "cuda/sparse/keys.cuh"

namespace mxfour::cuda {

/// Of a value that the lanes with this one's two heads have.
template <class Join>
__device__ __forceinline__ float2 across_keys(float2 value, const Join& join) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    value = {join(value.x, __shfl_xor_sync(~0U, value.x, distance)),
             join(value.y, __shfl_xor_sync(~0U, value.y, distance))};
  }
  return value;
}

__device__ __forceinline__ float2 larger(float2 a, float2 b) {
  return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)};
}

/// What the sums so far are multiplied by when the largest score rises.
__device__ __forceinline__ float2 fading(float2 before, float2 now) {
  return {two_to(before.x - now.x), two_to(before.y - now.y)};
}

/// A warp's eight heads. Lane 4g + c has heads 2c and 2c + 1 of key g in each octet of keys.
class TileScores {
 public:
  /// at(i) is a product's result for the i-th 16 keys. Only `count` keys exist.
  template <class At>
  __device__ __forceinline__ TileScores(const At& at, int count, float scale) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float4 sum = at(i / 2);
      const auto scaled = [&](float score, int octet) {
        return 8 * octet + ptx::lane_id() / 4 < count ? score * scale : -INFINITY;
      };
      scores_[i] = {scaled(sum.x, i), scaled(sum.y, i)};
      scores_[i + 1] = {scaled(sum.z, i + 1), scaled(sum.w, i + 1)};
    }
  }

  [[nodiscard]] __device__ __forceinline__ float2 largest() const {
    float2 own{kNoScore, kNoScore};
#pragma unroll
    for (const float2 two : scores_) own = larger(own, two);
    return across_keys(own, [](float a, float b) { return fmaxf(a, b); });
  }

  /// Writes an 8 x 8 matrix [head][key] for each octet, and returns this lane's sums.
  __device__ __forceinline__ float2 weigh(float2 largest, uint32_t* weights) const {
    float2 sums{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 own = fading(scores_[i], largest);
      sums = {sums.x + own.x, sums.y + own.y};
      weights[32 * i + ptx::lane_id()] = ptx::transpose(pack_bf16(own.x, own.y));
    }
    return sums;
  }

 private:
  float2 scores_[8];
};

/// A lane's part of its two heads' sums over the tiles so far.
struct Totals {
  float2 own{};

  __device__ __forceinline__ void add(float2 factors, float2 sums) {
    own = {own.x * factors.x + sums.x, own.y * factors.y + sums.y};
  }

  /// The two heads' last factors. If it `writes`, their log_totals too.
  __device__ __forceinline__ float2 close(const sparse::Problem& p, int64_t token, int first_head,
                                          float2 largest, bool writes) const {
    const float2 totals = across_keys(own, [](float a, float b) { return a + b; });
    const auto factor = [&](int head, float most, float total) {
      const float sink = p.sinks[min(head, p.shape.heads - 1)];
      if (writes && p.log_totals != nullptr && ptx::lane_id() < 4 && head < p.shape.heads)
        p.log_totals[token * p.shape.heads + head] = log_total_of(most, total, sink);
      return closing_factor(most, total, sink);
    };
    const int head = first_head + ptx::lane_id() % 4 * 2;
    return {factor(head, largest.x, totals.x), factor(head + 1, largest.y, totals.y)};
  }
};

}  // namespace mxfour::cuda
