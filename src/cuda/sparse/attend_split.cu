// The sparse product for a few tokens, spread over the whole card with the bits of attend.cuh.
//
// One kernel scores 16 keys a block. In the next a block takes 32 of the values through all keys,
// which it decodes while the first still runs.
#include "core/sparse/store.h"
#include "cuda/reduce.cuh"
#include "cuda/sparse/softmax.cuh"

namespace mxfour::cuda {
namespace {

/// 16 values of a key, on their way to two 8 x 8 matrices in shared memory.
class Sixteen {
 public:
  /// Zeros without a key.
  __device__ __forceinline__ void fetch(const sparse::Problem& p, const uint8_t* key, int index) {
    const int coded = p.shape.quantised ? p.plain() / 16 : 0;
    const auto* vectors = reinterpret_cast<const uint4*>(key);
    if (key == nullptr) return;
    if (index < coded) {
      first_ = vectors[index];
      scale_ = key[p.plain() + 4 * kTurnedPairs + index / 4];
    } else {
      first_ = vectors[2 * index - coded];
      second_ = vectors[2 * index - coded + 1];
    }
  }

  __device__ __forceinline__ void put(uint4* row) const {
    const auto scaled = [&](uint32_t tiny) {
      return scale_in_two_steps(tiny, scale_ * 0x00800080);
    };
    row[0] = scale_ < 0 ? first_ : widen_e4m3(first_.x, first_.y, scaled);
    row[8] = scale_ < 0 ? second_ : widen_e4m3(first_.z, first_.w, scaled);
  }

 private:
  uint4 first_{};
  uint4 second_{};
  int scale_ = -1;
};

/// For eight heads: a product's result for each 16 keys, as the lanes hold it.
__device__ __forceinline__ float4* scores_of(const sparse::Problem& p, int octet) {
  const int64_t octets = 2 * ceil_div(p.shape.heads, 16);
  return reinterpret_cast<float4*>(p.scores) + ptx::lane_id() +
         (blockIdx.z * octets + octet) * (sparse::most_seen(p.sizes, p.ratio) / 16 * 32);
}

constexpr int kScoringThreads = 128;

template <int kSize>
__global__ void __launch_bounds__(kScoringThreads)
    split_scores_kernel(const __grid_constant__ sparse::Problem p) {
  __shared__ uint4 keys[2][kSize / 8][8];
  __shared__ uint4 queries[2][kSize / 8][8];
  const int token = blockIdx.z;
  const int octet = threadIdx.x / 64;
  const int part = threadIdx.x / 8 % 8;
  const int own = 8 * octet + threadIdx.x % 8;  // its key and its head

  // Find the key, unless that has to wait for the choice.
  const sparse::Row row = p.row(token);
  const int count = row.position < 0 ? 0 : p.seen(row);
  const int index = blockIdx.x * 16 + own;
  const bool is_chosen = p.chooses(row.position) && index >= p.in_window(row);
  const uint8_t* key = index < count && !is_chosen ? p.seen_key(token, row, index) : nullptr;
  if (key != nullptr) ptx::prefetch_line(key + min(128 * part, p.key_bytes() - 1));
  ptx::follow_previous_kernel();
  if (blockIdx.x * 16 >= count) return;

  const Bf16* head = p.queries + p.head_at(token, min(blockIdx.y * 16 + own, p.shape.heads - 1));
#pragma unroll
  for (int i = part; i < part + kSize / 8; i += 8)
    ptx::copy_own<false>(ptx::shared_address(&queries[octet][i][own % 8]), head + 8 * i, 16);
  ptx::close_group();
  if (index < count && is_chosen) key = p.seen_key(token, row, index);
  Sixteen values[kSize / 128];
#pragma unroll
  for (int i = 0; i < kSize / 128; ++i) values[i].fetch(p, key, 8 * i + part);
#pragma unroll
  for (int i = 0; i < kSize / 128; ++i) values[i].put(&keys[octet][2 * (8 * i + part)][own % 8]);
  ptx::wait_for_groups<0>();
  __syncthreads();

  // A warp for each eight heads, with the two halves of the sum apart.
  const int warp = threadIdx.x / 32;
  const int matrix = ptx::lane_id() / 8;
  if (warp >= 2) return;
  float sums[2][4] = {};
#pragma unroll 2
  for (int first = 0; first < kSize / 16; first += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = half * kSize / 16 + first;
      uint32_t right[4];
      ptx::load_matrices<false>(ptx::shared_address(&queries[warp][at + matrix][own % 8]), right);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        uint32_t left[4];
        ptx::load_matrices<false>(
            ptx::shared_address(&keys[matrix % 2][at + i + matrix / 2][own % 8]), left);
        ptx::mma(sums[half], left, right[i], right[i + 1]);
      }
    }
  }
  float4 total = four_of(sums[0]);
  total += four_of(sums[1]);
  scores_of(p, 2 * blockIdx.y + warp)[32 * blockIdx.x] = total;
}

/// In a round each warp weighs one tile, and then two of them add up 16 values each.
class SplitValues {
 public:
  static constexpr int kWarps = 10;  // enough for the published window and top-k

  struct Shared {
    uint4 values[kWarps][8][4][8];  // 8 x 8 matrices [key][value]
    uint32_t weights[kWarps][8 * 32];
    float2 largest[kWarps][4];
    float2 factors[kWarps][4];
    float2 sums[kWarps][32];
    Pair turns[16];
  };

  __device__ __forceinline__ SplitValues(const sparse::Problem& p, Shared& shared)
      : p_(p), shared_(shared), row_(p.row(blockIdx.z)) {}

  __device__ __forceinline__ void run() {
    if (row_.position < 0) return ptx::follow_previous_kernel();
    if (warp() == kWarps - 1 && lane() < 16 && first_turn() >= 0)
      shared_.turns[lane()] = p_.turn(row_.position, first_turn() + lane()) * Pair{1, -1};
    if (threadIdx.x == 0) ptx::prefetch_line(p_.sinks + 8 * blockIdx.y);
    const int count = p_.seen(row_);
#pragma unroll 1
    for (int first = 0; first < count; first += kWarps * kSparseTileKeys) {
      const int own = first + warp() * kSparseTileKeys;
      const int tiles = min(kWarps, ceil_div(count - first, kSparseTileKeys));
      if (own < count) bring(own, count);
      if (first == 0) ptx::follow_previous_kernel();
      weigh(own, count, tiles);
      __syncthreads();
      if (warp() < 2) add(tiles);
      __syncthreads();
    }
    if (warp() < 2) write();
  }

 private:
  static __device__ __forceinline__ int lane() { return ptx::lane_id(); }
  static __device__ __forceinline__ int warp() { return threadIdx.x / 32; }

  __device__ __forceinline__ int first_turn() const { return 16 * blockIdx.x - p_.plain() / 2; }

  __device__ __forceinline__ void bring(int first, int count) {
    const uint8_t* keys[2];
    Sixteen parts[4];  // flat: nvcc gives only the first row of [2][2] its members' initialisers
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = first + 32 * i + lane();
      keys[i] = index < count ? p_.seen_key(blockIdx.z, row_, index) : nullptr;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[i].fetch(p_, keys[i / 2], 2 * blockIdx.x + i % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      parts[i].put(&shared_.values[warp()][i / 2 * 4 + lane() / 8][i % 2 * 2][lane() % 8]);
  }

  __device__ __forceinline__ void weigh(int first, int count, int tiles) {
    const float4* own = scores_of(p_, blockIdx.y) + first / 16 * 32;
    const TileScores scores(
        [&](int i) { return first + 16 * i < count ? __ldcg(own + 32 * i) : float4{}; },
        count - first, p_.scale);
    const float2 largest = scores.largest();
    if (lane() < 4) shared_.largest[warp()][lane()] = largest;
    __syncthreads();
    float2 before = largest_;
#pragma unroll
    for (int tile = 0; tile < kWarps; ++tile) {
      if (tile == warp()) before = largest_;
      largest_ = larger(largest_, shared_.largest[tile][lane() % 4]);
    }
    if (warp() >= tiles) return;
    const float2 now = larger(before, largest);
    shared_.sums[warp()][lane()] = scores.weigh(now, shared_.weights[warp()]);
    if (lane() < 4) shared_.factors[warp()][lane()] = fading(before, now);
  }

  __device__ __forceinline__ void rescale(float2 factors) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums_[i] *= i % 2 ? factors.y : factors.x;
  }

  __device__ __forceinline__ void add(int tiles) {
    const int matrix = lane() / 8;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      uint32_t left[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4& own =
            shared_.values[tile][2 * i + matrix / 2][2 * warp() + matrix % 2][lane() % 8];
        ptx::load_matrices<true>(ptx::shared_address(&own), left[i]);
      }
      const uint32_t* weights = shared_.weights[tile] + lane();
      const float2 factors = shared_.factors[tile][lane() % 4];
      totals_.add(factors, shared_.sums[tile][lane()]);
      rescale(factors);
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::mma(sums_, left[i], weights[64 * i], weights[64 * i + 32]);
    }
  }

  __device__ __forceinline__ void write() {
    rescale(totals_.close(p_, blockIdx.z, 8 * blockIdx.y, largest_, blockIdx.x + warp() == 0));
    const int head = 8 * blockIdx.y + lane() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int pair = 8 * warp() + 4 * i + lane() % 4;
      const Pair own = Pair::of(ptx::transpose(pack_bf16(sums_[2 * i], sums_[2 * i + 1])));
      if (head >= p_.shape.heads) continue;
      (first_turn() < 0 ? own : own.turned(shared_.turns[pair]))
          .store(p_.out + p_.head_at(blockIdx.z, head), 16 * blockIdx.x + pair);
    }
  }

  const sparse::Problem& p_;
  Shared& shared_;
  sparse::Row row_;
  float sums_[4] = {};
  float2 largest_{kNoScore, kNoScore};
  Totals totals_;
};

__global__ void __launch_bounds__(32 * SplitValues::kWarps, 2)
    split_values_kernel(const __grid_constant__ sparse::Problem p) {
  extern __shared__ __align__(128) char memory[];
  SplitValues(p, *reinterpret_cast<SplitValues::Shared*>(memory)).run();
}

}  // namespace

void launch_sparse_split(const Stream& stream, const sparse::Problem& p) {
  with_size(p, [&]<int kSize>() {
    stream.launch(split_scores_kernel<kSize>,
                  {sparse::most_seen(p.sizes, p.ratio) / 16, ceil_div(p.shape.heads, 16),
                   p.sizes.tokens, kScoringThreads},
                  p);
  });
  stream.launch(split_values_kernel,
                {p.shape.size / 32, ceil_div(p.shape.heads, 8), p.sizes.tokens,
                 32 * SplitValues::kWarps, sizeof(SplitValues::Shared)},
                p);
}

}  // namespace mxfour::cuda
