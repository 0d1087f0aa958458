// The backward pass with mma.sync: a block takes one tile, and copies the next other one meanwhile.
#include "cuda/attention/gradient.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;

/// pairs += own . the rows of a tile's operand.
template <int kSize>
__device__ __forceinline__ void pair_up(const uint32_t (&own)[kSize / 16][4], uint32_t others,
                                        float (&pairs)[kTileRows / 8][4]) {
#pragma unroll
  for (int step = 0; step < kSize / 16; step += 2) {
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
      uint32_t b[4];
      ptx::load_matrices<false>(
          others + PageLayout<kSize>::key(8 * j, 2 * step) + ptx::lane_id() * 16, b);
      ptx::mma(pairs[j], own[step], b[0], b[1]);
      ptx::mma(pairs[j], own[step + 1], b[2], b[3]);
    }
  }
}

/// sums += pairs . a tile's operand.
template <int kSize>
__device__ __forceinline__ void add_tile(const float (&pairs)[kTileRows / 8][4], uint32_t others,
                                         float (&sums)[kSize / 8][4]) {
#pragma unroll
  for (int step = 0; step < kTileRows / 16; step += 2) {
    uint32_t a[2][4];
    pack_weights(pairs, step, a[0]);
    pack_weights(pairs, step + 1, a[1]);
#pragma unroll
    for (int j = 0; j < kSize / 8; ++j) {
      uint32_t b[4];
      ptx::load_matrices<true>(
          others + PageLayout<kSize>::key(ptx::lane_id(), 0) + PageLayout<kSize>::key(16 * step, j),
          b);
      ptx::mma(sums[j], a[0], b[0], b[1]);
      ptx::mma(sums[j], a[1], b[2], b[3]);
    }
  }
}

template <int kSize, Role kRole>
__global__ void __launch_bounds__(kThreads)
    gradient_kernel(const __grid_constant__ AttentionGradientProblem p) {
  using Own = OwnGradients<kSize, kRole>;
  constexpr int kBytes = GradientTile::bytes(kSize);
  extern __shared__ __align__(128) char memory[];
  ptx::follow_previous_kernel();
  const GradientItem& item = p.item(Own::kSide, blockIdx.x / kItemTiles / p.forward.kv_heads);
  const int kv_head = blockIdx.x / kItemTiles % p.forward.kv_heads;
  const int number = item.first + blockIdx.x % kItemTiles;
  const auto [first, end] = p.text(Own::kSide, item).meetings(number);
  if (end == 0) return;

  const auto stage_of = [&](int tile) { return memory + tile % 2 * kBytes; };
  const auto fetch = [&](int tile) {
    const auto* from =
        reinterpret_cast<const char*>(p.tile(item.tiles[Own::kOther] + tile, kv_head).operands);
    for (int at = threadIdx.x * 16; at < kBytes; at += kThreads * 16)
      ptx::copy_own<false>(ptx::shared_address(stage_of(tile)) + at, from + at, 16);
    ptx::close_group();
  };
  fetch(first);

  Own own(p, item, kv_head, number);
#pragma unroll 1
  for (int tile = first; tile < end; ++tile) {
    ptx::wait_for_groups<0>();
    __syncthreads();
    if (tile + 1 < end) fetch(tile + 1);
    const GradientTile other{reinterpret_cast<Bf16*>(stage_of(tile)), kSize};
    const uint32_t others = ptx::shared_address(other.operands);

    typename Own::Pairs weights = {};
    pair_up<kSize>(own.operands[0], others, weights);
    own.weigh(weights, tile, other);
    if constexpr (Own::kOfValues)
      add_tile<kSize>(weights, others + Own::kOperandBytes, own.sums[1]);
    if constexpr (Own::kOfScores) {
      typename Own::Pairs grads = {};
      pair_up<kSize>(own.operands[1], others + Own::kOperandBytes, grads);
      own.differentiate(grads, weights, other);
      add_tile<kSize>(grads, others, own.sums[0]);
    }
  }
  own.store(item, kv_head);
}

}  // namespace

void launch_gradients_sm80(const Stream& stream, const AttentionGradientProblem& p) {
  for_each_role(p.forward.size, [&]<int kSize, Role kRole>() {
    constexpr Side kSide = OwnGradients<kSize, kRole>::kSide;
    stream.launch(gradient_kernel<kSize, kRole>,
                  {.x = int64_t{p.items[kSide]} * p.forward.kv_heads * kItemTiles,
                   .threads = kThreads,
                   .shared_bytes = 2 * GradientTile::bytes(kSize)},
                  p);
  });
}

}  // namespace mxfour::cuda
