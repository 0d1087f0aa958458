// Checked arguments of the cached attention, and the order of its sums.
//
// Keys fall by position into tiles, and tiles into spans. A tile is summed under its own largest
// score. A span merges its tiles in order, a token its spans in order, and the sink comes last.
// Merging an empty part changes no bit, so it does not matter which of those a kernel visits.
#pragma once

#include <cmath>
#include <cstdint>

#include "format/bf16.h"

namespace mxfour {

constexpr int kTileKeys = 64;
constexpr int kSpanTiles = 4;
constexpr int kSpanKeys = kTileKeys * kSpanTiles;
constexpr int kMaxGroup = 16;
constexpr int kMaxHeadSize = 64;

constexpr float kLog2E = 1.442695041F;  // scores are kept in units of log 2
constexpr float kNoScore = -1e30F;      // the largest score of an empty part

MXFOUR_INLINE float two_to(float exponent) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
#else
  return exp2f(exponent);
#endif
}

/// Brings the sums of two parts under the larger of their largest scores.
struct Merge {
  float largest;
  float first;
  float second;

  MXFOUR_INLINE Merge(float a, float b)
      : largest(fmaxf(a, b)), first(two_to(a - largest)), second(two_to(b - largest)) {}

  MXFOUR_INLINE float operator()(float a, float b) const {
#ifdef __CUDA_ARCH__
    return fmaf(b, second, a * first);
#else
    return b * second + a * first;
#endif
  }
};

/// What turns a token's sums into its result.
MXFOUR_INLINE float closing_factor(float largest, float total, float sink) {
  const Merge merge(largest, sink * kLog2E);
  return merge.first / merge(total, 1);
}

struct AttentionProblem {
  int tokens;  // in a step, one for each sequence
  int heads;
  int kv_heads;
  int size;
  int slots;
  int window;  // never 0
  int limit;   // of positions
  int start;
  const int32_t* positions;  // null for a prompt
  Bf16* qkv;
  Bf16* cache;
  const Bf16* turns;
  const float* sinks;
  Bf16* out;

  [[nodiscard]] MXFOUR_INLINE int group() const { return heads / kv_heads; }
  [[nodiscard]] MXFOUR_INLINE float scale() const { return kLog2E / sqrtf(size); }

  /// The most that one token's keys touch.
  [[nodiscard]] MXFOUR_INLINE int spans() const {
    return ceil_div(window < slots ? window : slots, kSpanKeys) + 1;
  }

  [[nodiscard]] MXFOUR_INLINE int first_key(int position) const {
    return position < window ? 0 : position - window + 1;
  }

  [[nodiscard]] MXFOUR_INLINE Bf16* query(int64_t token, int head) const {
    return qkv + (token * (heads + 2 * kv_heads) + head) * size;
  }

  /// A token's own key (0) or value (1).
  [[nodiscard]] MXFOUR_INLINE Bf16* fresh(int64_t token, int kv_head, int which) const {
    return query(token, heads + which * kv_heads + kv_head);
  }

  [[nodiscard]] MXFOUR_INLINE Bf16* cached(int64_t sequence, int kv_head, int position) const {
    return cache + ((sequence * kv_heads + kv_head) * slots + position % slots) * 2 * size;
  }

  [[nodiscard]] MXFOUR_INLINE Bf16* result(int64_t token, int head) const {
    return out + (token * heads + head) * size;
  }

  /// One value of a rotated head, rounded after every operator but the last, as in gpt-oss.
  [[nodiscard]] MXFOUR_INLINE float rotated(const Bf16* head, int position, int i) const {
    const int half = size / 2;
    const Bf16* turn = turns + int64_t{position} * size + (i < half ? i : i - half);
    const float other = i < half ? -to_float(head[i + half]) : to_float(head[i - half]);
    return round_bf16(to_float(head[i]) * to_float(turn[0])) +
           round_bf16(other * to_float(turn[half]));
  }
};

}  // namespace mxfour
