// What the backward pass's kernels share: a warp's 16 rows of a tile, and their gradients.
//
// Tiles hold 8 x 8 matrices in the order of a page's keys, and are read either way round.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace mxfour::cuda {

/// Which gradients a kernel sums. At a size of 128, both of the keys' side overflow the registers.
enum class Role { kQueries, kKeys, kValues, kKeysAndValues };

/// Calls visit<size, role>() for each kernel of a backward pass.
template <class Visit>
void for_each_role(int size, const Visit& visit) {
  with_head_size(size, [&]<int kSize>() {
    visit.template operator()<kSize, Role::kQueries>();
    if constexpr (kSize < 128) {
      visit.template operator()<kSize, Role::kKeysAndValues>();
    } else {
      visit.template operator()<kSize, Role::kKeys>();
      visit.template operator()<kSize, Role::kValues>();
    }
  });
}

template <int kSize, Role kRole>
struct OwnGradients {
  static constexpr Side kSide = kRole == Role::kQueries ? kQueries : kKeys;
  static constexpr Side kOther = kSide == kQueries ? kKeys : kQueries;
  static constexpr bool kOfScores = kRole != Role::kValues;  // for the queries or the keys
  static constexpr bool kOfValues = kRole == Role::kValues || kRole == Role::kKeysAndValues;
  static constexpr int kOctets = kSize / 8;
  static constexpr int kOperandBytes = kTileRows * kSize * 2;
  using Pairs = float[kTileRows / 8][4];  // of the warp's rows with another tile's

  const AttentionGradientProblem& p;
  int first_row;
  int width;
  int last_seen[2];
  int first_common;  // the whole tile sees the other side's rows from here
  int last_common;   // to here
  float log_totals[2];
  float dots[2];
  uint32_t operands[2][kSize / 16][4];
  float sums[2][kOctets][4] = {};  // from the scores' gradients, and from the weights

  __device__ __forceinline__ OwnGradients(const AttentionGradientProblem& problem,
                                          const GradientItem& item, int kv_head, int tile)
      : p(problem), first_row(tile * kTileRows + threadIdx.x / 32 % 4 * 16) {
    const SideOfText text = p.text(kSide, item);
    const GradientTile own = p.tile(item.tiles[kSide] + tile, kv_head);
    const auto* words = reinterpret_cast<const uint32_t*>(own.operands) +
                        PageLayout<kSize>::key(first_row % kTileRows, 0) / 4 + ptx::lane_id();
#pragma unroll
    for (int i = 0; i < (kOfScores ? 4 : 2) * kOctets; ++i) {
      const int which = i / (2 * kOctets);
      const int octet = i / 2 % kOctets;
      operands[which][octet / 2][i % 4] =
          words[(which * kOperandBytes + PageLayout<kSize>::key(i % 2 * 8, octet)) / 4];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      last_seen[half] = text.last_seen(row(half));
      log_totals[half] = kSide == kQueries ? own.log_totals()[row(half) % kTileRows] : 0;
      dots[half] = kSide == kQueries ? own.dots()[row(half) % kTileRows] : 0;
    }
    width = text.width;
    first_common = text.last_seen((tile + 1) * kTileRows - 1) + 1 - width;
    last_common = text.last_seen(tile * kTileRows);
  }

  /// Turns the scores with another tile, of which `other` is a copy, into weights.
  __device__ __forceinline__ void weigh(Pairs& scores, int tile, GradientTile other) const {
    if (tile * kTileRows < first_common || (tile + 1) * kTileRows - 1 > last_common)
      mask(scores, tile * kTileRows, last_seen, width);
    for_each_pair(log_totals, other.log_totals(), [&](int j, int i, float log_total) {
      scores[j][i] = two_to(fmaf(scores[j][i], p.forward.scale, -log_total));
    });
  }

  /// Turns the weights' gradients into the scores'.
  __device__ __forceinline__ void differentiate(Pairs& grads, const Pairs& weights,
                                                GradientTile other) const {
    for_each_pair(dots, other.dots(), [&](int j, int i, float dot) {
      grads[j][i] = weights[j][i] * (grads[j][i] - dot);
    });
  }

  __device__ __forceinline__ void store(const GradientItem& item, int kv_head) const {
    const int rows = p.text(kSide, item).rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [token, head] = p.place(kSide, item, kv_head, min(row(half), rows - 1));
      const auto write = [&](const Head<kSize>& gradient, Bf16* to) {
        if (row(half) < rows) gradient.store(reinterpret_cast<char*>(to), 16);
      };
      if constexpr (kOfScores) write(before_turn(half, token, head), p.gradient(token, head));
      if constexpr (kOfValues) {
        Head<kSize> value;
#pragma unroll
        for (int j = 0; j < kOctets; ++j)
          value.pairs[j] = pack_bf16(sums[1][j][2 * half], sums[1][j][2 * half + 1]);
        write(value, p.gradient(token, head + p.forward.kv_heads));
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int row(int half) const {
    return first_row + 8 * half + ptx::lane_id() / 4;
  }

  /// Calls visit(octet, place in it, the figure of that pair's query).
  template <class Visit>
  static __device__ __forceinline__ void for_each_pair(const float (&own)[2], const float* others,
                                                       const Visit& visit) {
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
      float2 two{};
      if (kSide == kKeys) two = reinterpret_cast<const float2*>(others)[4 * j + ptx::lane_id() % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(j, i, kSide == kQueries ? own[i / 2] : i % 2 == 0 ? two.x : two.y);
    }
  }

  /// A half's gradient before the rotation, and before any norm.
  __device__ __forceinline__ Head<kSize> before_turn(int half, int64_t token, int head) const {
    constexpr int kOwn = 2 * kOctets;
    const auto turns = Head<kSize>::at(p.forward.turns + token * kSize);
    float grads[kOwn];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const float first = sums[0][i / 2][2 * half + i % 2] * p.slope;
      const float second = sums[0][(kOctets + i) / 2][2 * half + i % 2] * p.slope;
      grads[i] = fmaf(first, turns[i], second * turns[kOctets + i]);
      grads[kOctets + i] = fmaf(second, turns[i], -first * turns[kOctets + i]);
    }
    if (p.gain(kSide) != nullptr) {
      const auto gain = Head<kSize>::at(p.gain(kSide));
      const auto given = Head<kSize>::at(p.forward.query(token, head));
      const float factor = inverse_rms(given.dot(given), kSize, p.forward.eps);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) grads[i] *= gain[i];
      const float along = given.dot(grads) * factor * factor / kSize;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) grads[i] = fmaf(-along, given[i], grads[i]) * factor;
    }
    Head<kSize> result;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) result.pairs[j] = pack_bf16(grads[2 * j], grads[2 * j + 1]);
    return result;
  }
};

}  // namespace mxfour::cuda
