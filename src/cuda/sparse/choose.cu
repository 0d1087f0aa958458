// The indexer: its scores, and the best of them.
#include <cuda_bf16.h>

#include <algorithm>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/reduce.cuh"
#include "cuda/sparse/sparse.h"

namespace mxfour::cuda {
namespace {

// The scores. A warp keeps one token's queries in registers as the B operand, and streams keys past
// them with no shared memory. Lane 4g + c has block c of 32 values, of head g and of key g.

constexpr int kScoringWarps = 4;
constexpr int kOctets = sparse::kMaxIndexHeads / 8;
constexpr int kPairs = sparse::kIndexBlock / 2;
constexpr float kLargest = 0x1.FEp127F;  // BF16's, which also stands for a NaN

struct Parameters : sparse::Choice {
  int keys;  // of a warp
};

/// A lane's part of one key, as it is stored.
template <bool kQuantised>
struct IndexKey {
  uint4 vectors[kQuantised ? 1 : 4];
  uint32_t scale = 0;

  __device__ __forceinline__ IndexKey(sparse::Problem::IndexKey key, int block) {
#pragma unroll
    for (int i = 0; i < sizeof vectors / 16; ++i)
      vectors[i] = reinterpret_cast<const uint4*>(key.values + block * sizeof vectors)[i];
    if constexpr (kQuantised) scale = key.scales[block] * 0x00800080;
  }

  /// Of MXFP4, values i and i + 4 of each eight.
  __device__ __forceinline__ uint32_t pair(int index) const {
    const auto* words = reinterpret_cast<const uint32_t*>(vectors);
    if constexpr (kQuantised) {
      const uint32_t codes = words[index / 4] << (12 - index % 4 * 4);
      const uint32_t tiny = (codes & 0x80008000) | (codes >> 6 & 0x01C001C0);  // times 2^-126
      return ptx::multiply_bf16(ptx::multiply_bf16(tiny, 0x7E807E80), scale);
    } else {
      return words[index];
    }
  }
};

__device__ __forceinline__ uint32_t pack_positive(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <bool kQuantised>
__global__ void __launch_bounds__(32 * kScoringWarps, 2)
    score_kernel(const __grid_constant__ Parameters choice) {
  const sparse::Problem& p = choice.p;
  const int task = blockIdx.x * kScoringWarps + threadIdx.x / 32;
  const int token = choice.first + task % choice.count;
  const int first = task / choice.count * choice.keys;
  const int g = ptx::lane_id() / 4;
  const int c = ptx::lane_id() % 4;
  const sparse::Row row = p.row(token);
  const int end = min(p.entries(row.position), first + choice.keys);
  if (const int own = first + ptx::lane_id(); own < end) {
    ptx::prefetch_line(p.index_key(row, own).values);
    ptx::prefetch_line(p.index_key(row, own).scales);
  }
  ptx::follow_previous_kernel();
  if (!p.chooses(row.position) || first >= end) return;

  const auto key_at = [&](int index) {
    return IndexKey<kQuantised>(p.index_key(row, min(index, end - 1)), c);
  };
  IndexKey<kQuantised> keys[] = {key_at(first + g), key_at(first + g + 8)};
  uint32_t queries[kOctets][kPairs];
  uint32_t weights[kOctets];
#pragma unroll
  for (int j = 0; j < kOctets; ++j) {
    const auto weight = [&](int head) {
      return head < p.shape.index_heads ? p.index_weight(token, head) : 0;
    };
    weights[j] = pack_bf16(weight(8 * j + 2 * c), weight(8 * j + 2 * c + 1));
    const auto* own = reinterpret_cast<const uint4*>(
        p.index_query(token, min(8 * j + g, p.shape.index_heads - 1)) + c * sparse::kIndexBlock);
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      const uint4 v = own[i / 4];
      queries[j][i] = kQuantised ? ptx::permute(v.x, v.z, 0x5410) : v.x;
      queries[j][i + 1] = kQuantised ? ptx::permute(v.x, v.z, 0x7632) : v.y;
      queries[j][i + 2] = kQuantised ? ptx::permute(v.y, v.w, 0x5410) : v.z;
      queries[j][i + 3] = kQuantised ? ptx::permute(v.y, v.w, 0x7632) : v.w;
    }
  }

  Bf16* scores = choice.scores + int64_t{token - choice.first} * p.sizes.scored;
#pragma unroll 1
  for (int index = first + g; index - g < end; index += 16) {
    const IndexKey<kQuantised> own[] = {keys[0], keys[1]};
    keys[0] = key_at(index + 16);
    keys[1] = key_at(index + 24);
    float dots[kOctets][4] = {};
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      const uint32_t a[] = {own[0].pair(i), own[1].pair(i), own[0].pair(i + 1), own[1].pair(i + 1)};
#pragma unroll
      for (int j = 0; j < kOctets; ++j) ptx::mma(dots[j], a, queries[j][i], queries[j][i + 1]);
    }
    // The sum over the heads is one more product, with ones.
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < kOctets; j += 2) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two = dots[j + i / 2] + i % 2 * 2;
        a[i] = ptx::multiply_bf16(pack_positive(two[0], two[1]), weights[j + i / 2]);
      }
      ptx::mma(sums, a, 0x3F803F80, 0x3F803F80);
    }
    const float finite = fmaxf(fminf(c == 0 ? sums[0] : sums[2], kLargest), -kLargest);
    if (c < 2 && index + 8 * c < end) scores[index + 8 * c] = to_bf16(finite);
  }
}

// The choice. A block finds the last score to take, a bit at a time, and then lists the entries.

constexpr int kMaxThreads = 1024;

/// Neighbouring scores, with minus infinity past the last.
class Scores {
 public:
  static constexpr int kCount = 32;

  __device__ __forceinline__ Scores(const Bf16* scores, int first, int count) {
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 4) {
      uint4 own{kNone, kNone, kNone, kNone};
      if (first + 2 * i < count) own = *reinterpret_cast<const uint4*>(scores + first + 2 * i);
      words_[i] = own.x, words_[i + 1] = own.y, words_[i + 2] = own.z, words_[i + 3] = own.w;
    }
    if (first >= count || first + kCount <= count) return;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int left = count - first - 2 * i;
      if (left < 2) words_[i] = left < 1 ? kNone : ptx::permute(words_[i], kNone, 0x5410);
    }
  }

  /// The score at this place in the order of all 16-bit ones, twice.
  static __device__ __forceinline__ __nv_bfloat162 ranked(uint32_t rank) {
    return paired((rank ^ (rank < 0x8000 ? 0xFFFF : 0x8000)) * 0x00010001);
  }

  [[nodiscard]] __device__ __forceinline__ int reaching(__nv_bfloat162 bound) const {
    // A mask's half is -1, so the low half counts its own and borrows as many from the high one.
    uint32_t counts = 0;
#pragma unroll
    for (const uint32_t word : words_) counts -= __hge2_mask(paired(word), bound);
    return 2 * (counts & 0xFFFF) + (static_cast<int>(counts) >> 16);
  }

  /// A bit for each score for which holds(pair) has its half set.
  template <class Holds>
  [[nodiscard]] __device__ __forceinline__ uint32_t where(const Holds& holds) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) bits |= (holds(paired(words_[i])) >> 15 & 3) << 2 * i;
    return bits;
  }

 private:
  static constexpr uint32_t kNone = 0xFF80FF80;

  static __device__ __forceinline__ __nv_bfloat162 paired(uint32_t word) {
    return __nv_bfloat162_raw{static_cast<uint16_t>(word), static_cast<uint16_t>(word >> 16)};
  }

  uint32_t words_[kCount / 2];
};

/// Of every warp's value, in the lane with its number. Calls must take turns with two `parts`.
__device__ __forceinline__ int by_warp(int value, int (&parts)[32]) {
  if (ptx::lane_id() == 31) parts[threadIdx.x / 32] = value;
  __syncthreads();
  return ptx::lane_id() < blockDim.x / 32 ? parts[ptx::lane_id()] : 0;
}

__global__ void __launch_bounds__(kMaxThreads)
    choose_kernel(const __grid_constant__ sparse::Choice choice) {
  __shared__ int parts[2][32];
  const sparse::Problem& p = choice.p;
  const int64_t token = choice.first + blockIdx.x;
  const int position = p.row(token).position;
  ptx::follow_previous_kernel();
  if (!p.chooses(position)) return;
  const int count = p.entries(position);
  const int span = blockDim.x * Scores::kCount;
  const Bf16* all = choice.scores + int64_t{blockIdx.x} * p.sizes.scored;
  const int offset = threadIdx.x * Scores::kCount;
  const auto scores_at = [&](int first) { return Scores(all, first + offset, count); };
  Scores own = scores_at(0);

  // The rank after the threshold is the last that fails, so its count is that of the higher scores.
  uint32_t threshold = 0;
  int ties = p.shape.top_k;
#pragma unroll 1
  for (int bit = 15; bit >= 0; --bit) {
    const __nv_bfloat162 bound = Scores::ranked(threshold | 1 << bit);
    int found = offset < count ? own.reaching(bound) : 0;
#pragma unroll 1
    for (int first = span; first + offset < count; first += span)
      found += scores_at(first).reaching(bound);
    found = __reduce_add_sync(~0U, by_warp(__reduce_add_sync(~0U, found), parts[bit % 2]));
    if (found >= p.shape.top_k) {
      threshold |= 1 << bit;
    } else {
      ties = p.shape.top_k - found;
    }
  }

  // A round counts the higher scores in the low half of a word, and the equal ones in the high.
  const __nv_bfloat162 last = Scores::ranked(threshold);
  int higher = 0;
  int equal = 0;
#pragma unroll 1
  for (int first = 0, turn = 1; first < count; first += span, turn ^= 1) {
    if (first > 0) own = scores_at(first);
    const uint32_t above = own.where([&](__nv_bfloat162 pair) { return __hgt2_mask(pair, last); });
    const uint32_t level = own.where([&](__nv_bfloat162 pair) { return __heq2_mask(pair, last); });
    const uint32_t tally = __popc(above) | __popc(level) << 16;
    const uint32_t so_far = scan_over_warp(tally);
    const int theirs = by_warp(so_far, parts[turn]);
    const uint32_t before =
        so_far - tally + __reduce_add_sync(~0U, ptx::lane_id() < threadIdx.x / 32 ? theirs : 0);
    int room = max(0, ties - equal - static_cast<int>(before >> 16));  // for ties
    int32_t* to = p.chosen + token * p.shape.top_k + higher + (before & 0xFFFF) + ties - room;
    for (uint32_t left = above | (room > 0 ? level : 0); left != 0; left &= left - 1) {
      const int bit = __ffs(left) - 1;
      if ((above >> bit & 1) != 0 || room-- > 0) *to++ = first + offset + bit;
    }
    const uint32_t total = __reduce_add_sync(~0U, theirs);
    higher += total & 0xFFFF;
    equal += total >> 16;
  }
}

}  // namespace

void sparse_choose(const sparse::Choice& choice, Device device, const Context& context) {
  const Stream stream(device, context);
  // A warp's queries are as many bytes as 256 keys, so it takes many unless the card would idle.
  const int scored = choice.p.sizes.scored;
  const int64_t warps = 4 * kScoringWarps * stream.card().multiprocessors;
  int keys = 32;
  while (keys < 1024 && int64_t{choice.count} * scored / (2 * keys) >= warps) keys *= 2;
  const int64_t tasks = int64_t{choice.count} * ceil_div(scored, keys);
  stream.launch(choice.p.shape.quantised ? score_kernel<true> : score_kernel<false>,
                {.x = ceil_div(tasks, kScoringWarps), .threads = 32 * kScoringWarps},
                Parameters{choice, keys});
  stream.launch(
      choose_kernel,
      {.x = choice.count, .threads = std::clamp(scored / Scores::kCount, 32, kMaxThreads)}, choice);
}

}  // namespace mxfour::cuda
