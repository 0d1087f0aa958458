// The sparse product: a block takes some heads of one token through its keys, 64 at a time.
//
// The keys are the A operand and the heads are N, so the order of the sums does not depend on how
// many heads a block has. Each of two warp groups takes half of a head's values in both products.
// Between those, a warp for each eight heads adds the halves and takes the softmax.
#pragma once

#include "core/sparse/store.h"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/reduce.cuh"
#include "cuda/sparse/softmax.cuh"

namespace mxfour::cuda {

/// 8 x 8 matrices in shared memory: the bytes to the next along the sum, and to the next across it.
struct SharedOperand {
  uint32_t address;
  uint32_t along;
  uint32_t across;
};

/// `Products` has kHeads, kIsAsynchronous, and begin(), add<steps, transposed>(sums, a, b) and
/// finish() for a warp group's 64 rows.
template <int kSize, class Products>
class SparseBlock {
  static constexpr int kHeads = Products::kHeads;
  static constexpr int kOctets = kHeads / 8;
  static constexpr int kStages = Products::kIsAsynchronous ? 2 : 1;
  static constexpr int kParts = kSize / 128;  // of 64 values, in a group's half
  static constexpr uint32_t kOctetBytes = kSize * 16;

 public:
  struct Shared {
    char keys[kStages][kSparseTileKeys * kSize * 2];
    uint4 heads[kHeads * kSize / 8];   // the queries, laid out like the keys, and then the results
    float4 scores[kOctets][2][4][32];  // as the lanes hold them. The weights take their place.
    float2 factors[kHeads / 2];
    Pair turns[kTurnedPairs];
  };

  __device__ __forceinline__ SparseBlock(const sparse::Problem& p, Shared& shared)
      : p_(p), shared_(shared) {}

  __device__ __forceinline__ void run(const sparse::Row& row) {
    const int count = p_.seen(row);
    const int tiles = ceil_div(count, kSparseTileKeys);
    KeyGather<kSize> gather(p_, blockIdx.x, row);
    const auto bring = [&](int tile) {
      gather.put(shared_.keys[tile % kStages]);
      if (tile + 1 < tiles) gather.fetch(tile + 1);
    };
    for_each_vector([&](uint4& own, int head, int octet) {
      const Bf16* from = p_.queries + p_.head_at(blockIdx.x, min(head, p_.shape.heads - 1));
      ptx::copy_own<false>(ptx::shared_address(&own), from + 8 * octet, 16);
    });
    ptx::close_group();
    gather.fetch(0);
    if (warp() == 7) shared_.turns[lane()] = p_.turn(row.position, lane()) * Pair{1, -1};
    bring(0);
    ptx::wait_for_groups<0>();
    publish();

#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const uint32_t keys = ptx::shared_address(shared_.keys[tile % kStages]);
      score(keys, [&] {
        if (kStages == 2 && tile + 1 < tiles) bring(tile + 1);
      });
      __syncthreads();
      if (warp() < kOctets) weigh(count - tile * kSparseTileKeys);
      publish();
      add_values(keys);
      __syncthreads();
      if (kStages == 2 || tile + 1 == tiles) continue;
      bring(tile + 1);
      __syncthreads();
    }
    if (warp() < kOctets) close_totals();
    __syncthreads();
    write_results();
  }

 private:
  static __device__ __forceinline__ int lane() { return ptx::lane_id(); }
  static __device__ __forceinline__ int warp() { return threadIdx.x / 32; }
  static __device__ __forceinline__ int half() { return ptx::uniform(threadIdx.x / 128); }

  static __device__ __forceinline__ void publish() {
    if constexpr (Products::kIsAsynchronous) ptx::publish_to_copy_engine();
    __syncthreads();
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vector(const Visit& visit) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < kHeads * kSize / 8; i += kSparseThreads)
      visit(shared_.heads[i], blockIdx.y * kHeads + i / kSize * 8 + i % 8, i % kSize / 8);
  }

  template <class Meanwhile>
  __device__ __forceinline__ void score(uint32_t keys, const Meanwhile& meanwhile) {
    const uint32_t offset = half() * kOctetBytes / 2;
    float scores[kOctets][4] = {};
    ptx::pin(scores);
    Products::begin();
    Products::template add<kSize / 32, false>(
        scores, {keys + offset, 128, kOctetBytes},
        {ptx::shared_address(shared_.heads) + offset, 128, kOctetBytes});
    Products::finish(meanwhile);
    ptx::pin(scores);
#pragma unroll
    for (int j = 0; j < kOctets; ++j)
      shared_.scores[j][warp() / 4][warp() % 4][lane()] = four_of(scores[j]);
  }

  __device__ __forceinline__ void weigh(int count) {
    auto& own = shared_.scores[warp()];
    const auto both_halves = [&](int i) {
      float4 sum = own[0][i][lane()];
      sum += own[1][i][lane()];
      return sum;
    };
    const TileScores scores(both_halves, count, p_.scale);
    __syncwarp();
    const float2 before = largest_;
    largest_ = larger(before, scores.largest());
    const float2 factors = fading(before, largest_);
    totals_.add(factors, scores.weigh(largest_, reinterpret_cast<uint32_t*>(own)));
    if (lane() < 4) shared_.factors[4 * warp() + lane()] = factors;
  }

  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      const float2 factors = shared_.factors[4 * j + lane() % 4];
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) sums_[i / 4][j][i % 4] *= i % 2 ? factors.y : factors.x;
    }
  }

  __device__ __forceinline__ void add_values(uint32_t keys) {
    rescale();
#pragma unroll
    for (auto& part : sums_) ptx::pin(part);
    Products::begin();
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      Products::template add<kSparseTileKeys / 16, true>(
          sums_[i], {keys + (half() * kParts + i) * 8 * 128, kOctetBytes, 128},
          {ptx::shared_address(shared_.scores), 128, sizeof shared_.scores[0]});
    }
    Products::finish([] {});
#pragma unroll
    for (auto& part : sums_) ptx::pin(part);
  }

  __device__ __forceinline__ void close_totals() {
    const float2 factors =
        totals_.close(p_, blockIdx.x, blockIdx.y * kHeads + 8 * warp(), largest_, true);
    if (lane() < 4) shared_.factors[4 * warp() + lane()] = factors;
  }

  __device__ __forceinline__ void write_results() {
    rescale();
    auto* words = reinterpret_cast<uint32_t*>(shared_.heads) + lane();
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int octet = (warp() / 4 * kParts + i / 2) * 8 + warp() % 4 * 2 + i % 2;
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        const float* two = sums_[i / 2][j] + i % 2 * 2;
        words[(j * kSize / 8 + octet) * 32] = ptx::transpose(pack_bf16(two[0], two[1]));
      }
    }
    __syncthreads();
    for_each_vector([&](uint4 own, int head, int octet) {
      if (const int first = 4 * octet - (kSize / 2 - kTurnedPairs); first >= 0) {
        const auto turned = [&](uint32_t pair, int i) {
          return Pair::of(pair).turned(shared_.turns[first + i]).packed();
        };
        own = {turned(own.x, 0), turned(own.y, 1), turned(own.z, 2), turned(own.w, 3)};
      }
      if (head < p_.shape.heads)
        reinterpret_cast<uint4*>(p_.out + p_.head_at(blockIdx.x, head))[octet] = own;
    });
  }

  const sparse::Problem& p_;
  Shared& shared_;
  float sums_[kParts][kOctets][4] = {};
  float2 largest_{kNoScore, kNoScore};  // these two in the warps that take the softmax
  Totals totals_;
};

template <int kSize, class Products>
__global__ void __launch_bounds__(kSparseThreads, 1)
    sparse_kernel(const __grid_constant__ sparse::Problem p) {
  using Block = SparseBlock<kSize, Products>;
  extern __shared__ __align__(128) char memory[];
  ptx::follow_previous_kernel();
  const sparse::Row row = p.row(blockIdx.x);
  if (row.position >= 0) Block(p, *reinterpret_cast<Block::Shared*>(memory)).run(row);
}

template <class Products>
void launch_sparse(const Stream& stream, const sparse::Problem& p) {
  with_size(p, [&]<int kSize>() {
    stream.launch(sparse_kernel<kSize, Products>,
                  {.x = p.sizes.tokens,
                   .y = ceil_div(p.shape.heads, Products::kHeads),
                   .threads = kSparseThreads,
                   .shared_bytes = sizeof(typename SparseBlock<kSize, Products>::Shared)},
                  p);
  });
}

}  // namespace mxfour::cuda
