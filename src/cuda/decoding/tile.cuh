// A warp's 16 rows of queries on one tile of keys, which both attention kernels are made of.
#pragma once

#include "cuda/decoding/decoding.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime.h"

namespace mxfour::cuda {

/// In shared memory: each key, its value, and 16 bytes that shift the next one to other banks.
template <int kSize>
struct alignas(16) KeyTile {
  static constexpr int kPieces = kSize / 4;  // of 16 bytes, in a key and its value

  Bf16 rows[kTileKeys][2 * kSize + 8];

  /// By kThreads threads, from source(key, column). Outside `begin` to `end` they store zeros.
  template <int kThreads, class Source>
  __device__ __forceinline__ void fetch(int thread, int begin, int end, const Source& source) {
    const int column = thread % kPieces * 8;
#pragma unroll 4
    for (int first = 0; first < kTileKeys; first += kThreads / kPieces) {
      const int key = first + thread / kPieces;
      if (key >= begin && key < end) {
        ptx::copy_own<false>(ptx::shared_address(&rows[key][column]), source(key, column), 16);
      } else {
        *reinterpret_cast<uint4*>(&rows[key][column]) = {};
      }
    }
  }
};

/// Where a tile's keys lie in the cache, found with one division.
class CachedTile {
 public:
  __device__ __forceinline__ CachedTile(const AttentionProblem& p, int sequence, int kv_head,
                                        int first)
      : ring_(p.cached(sequence, kv_head, 0)),
        first_(first % p.slots),
        slots_(p.slots),
        width_(2 * p.size) {}

  __device__ __forceinline__ const Bf16* at(int key) const {
    return ring_ + (first_ + key < slots_ ? first_ + key : first_ + key - slots_) * width_;
  }

 private:
  const Bf16* ring_;
  int first_;
  int slots_;
  int width_;
};

/// Lane 4g + c has rows g and g + 8, and of each eight columns 2c and 2c + 1.
template <int kSize>
struct Partial {
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};
  float sums[kSize / 8][4] = {};

  __device__ __forceinline__ void merge(const Partial& other) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Merge both(largest[r], other.largest[r]);
      largest[r] = both.largest;
      total[r] = both(total[r], other.total[r]);
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i) {
        float& own = sums[i / 2][2 * r + i % 2];
        own = both(own, other.sums[i / 2][2 * r + i % 2]);
      }
    }
  }
};

/// A lane's columns of a row of a head's size, as pairs.
template <int kSize>
struct Pairs {
  uint32_t words[kSize / 8];

  static __device__ __forceinline__ Pairs at(const Bf16* row) {
    Pairs own;
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i)
      own.words[i] = reinterpret_cast<const uint32_t*>(row)[4 * i + ptx::lane_id() % 4];
    return own;
  }

  __device__ __forceinline__ void store(Bf16* row) const {
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i)
      reinterpret_cast<uint32_t*>(row)[4 * i + ptx::lane_id() % 4] = words[i];
  }

  /// As AttentionProblem::rotated().
  __device__ __forceinline__ Pairs rotated(const Pairs& turn) const {
    constexpr int kHalf = kSize / 16;
    Pairs out;
#pragma unroll
    for (int i = 0; i < 2 * kHalf; ++i) {
      const uint32_t other = i < kHalf ? words[i + kHalf] ^ 0x80008000 : words[i - kHalf];
      const uint32_t a = ptx::multiply_bf16(words[i], turn.words[i % kHalf]);
      const uint32_t b = ptx::multiply_bf16(other, turn.words[i % kHalf + kHalf]);
      out.words[i] = pack_bf16(low_bf16(a) + low_bf16(b), high_bf16(a) + high_bf16(b));
    }
    return out;
  }
};

template <int kSize>
struct Queries {
  Pairs<kSize> rows[2];
  int low[2];  // the keys that each sees
  int high[2];

  __device__ __forceinline__ Partial<kSize> attend(const KeyTile<kSize>& tile, int first_key,
                                                   float scale) const {
    const int lane = ptx::lane_id();
    const auto load = [&]<bool kIsValue>(int key, int column, uint32_t(&b)[4]) {
      const Bf16* row = tile.rows[key + lane % 8] + (kIsValue ? kSize : 0);
      ptx::load_matrices<kIsValue>(ptx::shared_address(row + column), b);
    };

    float scores[kTileKeys / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kSize / 8; k += 4) {
#pragma unroll
      for (int n = 0; n < kTileKeys / 8; ++n) {
        uint32_t b[4];
        load.template operator()<false>(8 * n, 8 * k + lane / 8 * 8, b);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t a[4] = {rows[0].words[k + i], rows[1].words[k + i],
                                 rows[0].words[k + i + 1], rows[1].words[k + i + 1]};
          ptx::mma(scores[n], a, b[i], b[i + 1]);
        }
      }
    }
    if (first_key < max(low[0], low[1]) || first_key + kTileKeys - 1 > min(high[0], high[1])) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        const int key = first_key + i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (key < low[i % 4 / 2] || key > high[i % 4 / 2]) scores[i / 4][i % 4] = -INFINITY;
      }
    }

    Partial<kSize> part;
    uint32_t shares[kTileKeys / 16][4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float largest = -INFINITY;
#pragma unroll
      for (const auto& four : scores) largest = fmaxf(largest, fmaxf(four[2 * r], four[2 * r + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, 2));
      part.largest[r] = fmaxf(largest * scale, kNoScore);
      float total = 0;
#pragma unroll
      for (int n = 0; n < kTileKeys / 8; ++n) {
        const float even = two_to(fmaf(scores[n][2 * r], scale, -part.largest[r]));
        const float odd = two_to(fmaf(scores[n][2 * r + 1], scale, -part.largest[r]));
        total += even + odd;
        shares[n / 2][n % 2 * 2 + r] = pack_bf16(even, odd);
      }
      total += __shfl_xor_sync(~0U, total, 1);
      part.total[r] = total + __shfl_xor_sync(~0U, total, 2);
    }

#pragma unroll
    for (int k = 0; k < kTileKeys / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kSize / 8; n += 2) {
        uint32_t b[4];
        load.template operator()<true>(16 * k + lane / 8 % 2 * 8, 8 * n + lane / 16 * 8, b);
        ptx::mma(part.sums[n], shares[k], b[0], b[1]);
        ptx::mma(part.sums[n + 1], shares[k], b[2], b[3]);
      }
    }
    return part;
  }
};

void attend_prompt(const Stream& stream, const AttentionProblem& problem);

}  // namespace mxfour::cuda
