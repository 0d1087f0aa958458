// The indexer: its scores, and the best of them.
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
  ptx::follow_previous_kernel();
  const sparse::Row row = p.row(token);
  const int end = min(p.entries(row.position), first + choice.keys);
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
    if (c < 2 && index + 8 * c < end) scores[index + 8 * c] = to_bf16(c == 0 ? sums[0] : sums[2]);
  }
}

// The choice. A block finds the last score to take, a byte at a time, and then lists the entries.

constexpr int kThreads = 512;

/// Eight scores, each as an integer of 16 bits in the same order, or -1 past the end.
struct Ranks {
  int of[8];

  __device__ __forceinline__ Ranks(const Bf16* scores, int first, int count) {
    const uint4 vector = first < count ? *reinterpret_cast<const uint4*>(scores + first) : uint4{};
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float score = i % 2 == 0 ? low_bf16(words[i / 2]) : high_bf16(words[i / 2]);
      of[i] = first + i < count ? static_cast<int>(ranking(score, 0) >> 48) : -1;
    }
  }
};

struct Threshold {
  int rank;
  int wanted;  // of those that have it
};

/// For one warp: takes in the byte whose bin has the last of the wanted.
__device__ __forceinline__ void narrow(const int (&bins)[256], Threshold& threshold) {
  const auto [rank, wanted] = threshold;
  const int top = 255 - 8 * ptx::lane_id();
  int own = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) own += bins[top - i];
  int above = scan_over_warp(own) - own;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (above < wanted && above + bins[top - i] >= wanted)
      threshold = {rank << 8 | (top - i), wanted - above};
    above += bins[top - i];
  }
}

__global__ void __launch_bounds__(kThreads)
    choose_kernel(const __grid_constant__ sparse::Choice choice) {
  __shared__ int bins[2][256];
  __shared__ Threshold threshold;
  __shared__ int counts[2][kThreads / 32];
  const sparse::Problem& p = choice.p;
  const int64_t token = choice.first + blockIdx.x;
  const int warp = threadIdx.x / 32;
  bins[threadIdx.x / 256][threadIdx.x % 256] = 0;
  if (threadIdx.x == 0) threshold = {0, p.shape.top_k};
  ptx::follow_previous_kernel();
  const int position = p.row(token).position;
  if (!p.chooses(position)) return;
  const int count = p.entries(position);
  const Bf16* scores = choice.scores + int64_t{blockIdx.x} * p.sizes.scored;
  __syncthreads();

#pragma unroll
  for (int byte = 1; byte >= 0; --byte) {
    const int above = threshold.rank;
#pragma unroll 4
    for (int first = threadIdx.x * 8; first < count; first += kThreads * 8) {
      const Ranks ranks(scores, first, count);
#pragma unroll
      for (const int rank : ranks.of) {
        if (rank >> 8 * (byte + 1) == above) atomicAdd(&bins[byte][rank >> 8 * byte & 255], 1);
      }
    }
    __syncthreads();
    if (warp == 0) narrow(bins[byte], threshold);
    __syncthreads();
  }

  // A round counts the higher scores in the low half of a word, and the equal ones in the high.
  const auto [last, ties] = threshold;
  int higher = 0;
  int equal = 0;
  for (int round = 0; round * kThreads * 8 < count; ++round) {
    const int first = (round * kThreads + threadIdx.x) * 8;
    const Ranks ranks(scores, first, count);
    const auto tally = [last = last](int rank) { return rank > last ? 1 : (rank == last) << 16; };
    int own = 0;
#pragma unroll
    for (const int rank : ranks.of) own += tally(rank);
    int before = scan_over_warp(own);
    if (ptx::lane_id() == 31) counts[round % 2][warp] = before;
    __syncthreads();
    const int theirs = ptx::lane_id() < kThreads / 32 ? counts[round % 2][ptx::lane_id()] : 0;
    before += __reduce_add_sync(~0U, ptx::lane_id() < warp ? theirs : 0) - own;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int tied = equal + (before >> 16);
      if (ranks.of[i] > last || (ranks.of[i] == last && tied < ties))
        p.chosen[token * p.shape.top_k + higher + (before & 0xFFFF) + min(tied, ties)] = first + i;
      before += tally(ranks.of[i]);
    }
    const int all = __reduce_add_sync(~0U, theirs);
    higher += all & 0xFFFF;
    equal += all >> 16;
  }
}

}  // namespace

void sparse_choose(const sparse::Choice& choice, Device device, const Context& context) {
  const Stream stream(device, context);
  // A warp's queries are as many bytes as 256 keys, so it takes many unless the card would idle.
  const int scored = choice.p.sizes.scored;
  const int64_t warps = 4 * kScoringWarps * stream.card().multiprocessors;
  int keys = 64;
  while (keys < 1024 && int64_t{choice.count} * scored / (2 * keys) >= warps) keys *= 2;
  const int64_t tasks = int64_t{choice.count} * ceil_div(scored, keys);
  stream.launch(choice.p.shape.quantised ? score_kernel<true> : score_kernel<false>,
                {.x = ceil_div(tasks, kScoringWarps), .threads = 32 * kScoringWarps},
                Parameters{choice, keys});
  stream.launch(choose_kernel, {.x = choice.count, .threads = kThreads}, choice);
}

}  // namespace mxfour::cuda
