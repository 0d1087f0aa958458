// The backward pass with wgmma: persistent blocks of one producer warp, and a consumer group for
// each tile of an item. A group's own operands stay in registers, since from shared memory they
// would take as long to read as to multiply.
//
// A group starts one tile's scores, their weights' gradients and the tile before's sums together,
// and works on each as it arrives.
#include "cuda/attention/gradient.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kStages = 6;
constexpr int kWarps = 4 * kItemTiles;  // that consume
constexpr int kThreads = 32 * kWarps + 128;

template <int kSize>
struct Shared {
  char tiles[kStages][GradientTile::bytes(kSize)];
  Ring::Barriers barriers;
};

/// Calls visit(item, KV head) for the block's share.
template <class Visit>
__device__ __forceinline__ void for_own_items(const AttentionGradientProblem& p, Side side,
                                              const Visit& visit) {
  const uint32_t kv_heads = p.forward.kv_heads;
#pragma unroll 1
  for (int round = 0; back_and_forth(round) < p.items[side] * kv_heads; ++round)
    visit(p.item(side, back_and_forth(round) / kv_heads), back_and_forth(round) % kv_heads);
}

template <int kSize, Side kSide>
__device__ __forceinline__ void produce(const AttentionGradientProblem& p, Ring ring) {
  constexpr int kBytes = GradientTile::bytes(kSize);
  for_own_items(p, kSide, [&](const GradientItem& item, int kv_head) {
    const SideOfText text = p.text(kSide, item);
    // The consumers are still at the item before.
    if (const int own = item.first + ptx::lane_id();
        ptx::lane_id() < kItemTiles && own * kTileRows < text.rows) {
      ptx::prefetch(p.tile(item.tiles[kSide] + own, kv_head).operands, kBytes);
    }
    __syncwarp();
    const auto [first, end] = text.meetings(item.first, kItemTiles);
    const int others = item.tiles[1 - kSide];
#pragma unroll 1
    for (int tile = first; tile < end; ++tile) {
      auto copier = ring.acquire<ptx::BulkCopier>();
      copier.copy(ring.address(), p.tile(others + tile, kv_head).operands, kBytes);
      ring.publish(copier);
    }
  });
}

/// One own tile's meetings.
template <int kSize, Role kRole>
struct Consumer {
  using Own = OwnGradients<kSize, kRole>;
  static constexpr int kSteps = kTileRows / 16;

  Own own;
  Shared<kSize>& shared;
  Ring& ring;
  Own::Pairs weights = {};
  Own::Pairs grads = {};
  uint32_t packed[2][kSteps][4] = {};  // the gradients of the scores, and the weights

  __device__ __forceinline__ void consume(SideOfText::Meetings meetings) {
    ring.wait();
    start_pairs();
    finish_pairs<0>(meetings.first);
    pack();
#pragma unroll 1
    for (int tile = meetings.first + 1; tile < meetings.end; ++tile) {
      const int before = ring.leave();
      ring.wait();
      start_pairs();
      start_sums(before);
      finish_pairs<1>(tile);
      finish_sums(before);
      pack();
    }
    const int last = ring.leave();
    ptx::wgmma_fence();
    start_sums(last);
    finish_sums(last);
  }

  __device__ __forceinline__ void start_pairs() {
    const uint64_t others = ptx::describe(ring.address(), 128, kSize * 16);
    const auto start = [&](int which, Own::Pairs& pairs) {
      const uint64_t b = others + which * Own::kOperandBytes / 16;
      ptx::wgmma_afresh(pairs, own.operands[which][0], b);
#pragma unroll
      for (int step = 1; step < kSize / 16; ++step)
        ptx::wgmma<kTileRows / 8>(pairs, own.operands[which][step], b + 16 * step);
      ptx::wgmma_commit();
    };
    pin_sums();
    ptx::wgmma_fence();
    start(0, weights);
    if constexpr (Own::kOfScores) start(1, grads);
  }

  /// `kLater` commits have followed.
  template <int kLater>
  __device__ __forceinline__ void finish_pairs(int tile) {
    const GradientTile other{reinterpret_cast<Bf16*>(shared.tiles[ring.stage()]), kSize};
    ptx::wgmma_wait<kLater + (Own::kOfScores ? 1 : 0)>();
    ptx::pin(weights);
    own.weigh(weights, tile, other);
    ptx::pin(weights);
    ptx::keep_order();  // or the next wait comes before the exponentials
    if constexpr (Own::kOfScores) {
      ptx::wgmma_wait<kLater>();
      ptx::pin(grads);
      own.differentiate(grads, weights, other);
      ptx::pin(grads);
    }
  }

  __device__ __forceinline__ void start_sums(int stage) {
    const uint64_t others = ptx::describe(ptx::shared_address(shared.tiles[stage]), kSize * 16);
    for_each_sum([&](int which) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int offset = which * Own::kOperandBytes + PageLayout<kSize>::key(16 * step, 0);
        ptx::wgmma_transposed(own.sums[which], packed[which][step], others + offset / 16);
      }
    });
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_sums(int stage) {
    ptx::wgmma_wait();
    pin_sums();
    ring.release(stage);
  }

  __device__ __forceinline__ void pack() {
    for_each_sum([&](int which) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        pack_weights(which == 0 ? grads : weights, step, packed[which][step]);
    });
    pin_sums();
  }

  __device__ __forceinline__ void pin_sums() {
    for_each_sum([&](int which) {
      ptx::pin(own.sums[which]);
      ptx::pin(packed[which]);
    });
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_sum(const Visit& visit) {
    if constexpr (Own::kOfScores) visit(0);
    if constexpr (Own::kOfValues) visit(1);
  }
};

template <int kSize, Role kRole>
__device__ __forceinline__ void consume(const AttentionGradientProblem& p, Shared<kSize>& shared,
                                        Ring ring, int group) {
  constexpr Side kSide = OwnGradients<kSize, kRole>::kSide;
  const auto pass_over = [&](int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles) {
      ring.wait();
      ring.release();
    }
  };
  for_own_items(p, kSide, [&](const GradientItem& item, int kv_head) {
    const SideOfText text = p.text(kSide, item);
    const auto all = text.meetings(item.first, kItemTiles);
    const auto own = text.meetings(item.first + group);
    if (own.end == 0) return pass_over(all.end - all.first);
    Consumer<kSize, kRole> consumer{{p, item, kv_head, item.first + group}, shared, ring};
    pass_over(own.first - all.first);
    consumer.consume(own);
    consumer.own.store(item, kv_head);
    pass_over(all.end - own.end);
  });
}

template <int kSize, Role kRole>
__global__ void __launch_bounds__(kThreads, 1)
    gradient_kernel(const __grid_constant__ AttentionGradientProblem p) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const Ring ring(ptx::shared_address(&shared.barriers), ptx::shared_address(shared.tiles), kStages,
                  sizeof shared.tiles[0]);
  const int warp = ptx::uniform(threadIdx.x / 32);
  ring.init<ptx::BulkCopier>(warp == 0, kWarps);
  ptx::follow_previous_kernel();

  if (warp >= kWarps) {
    ptx::give_up_registers<24>();
    if (warp == kWarps) produce<kSize, OwnGradients<kSize, kRole>::kSide>(p, ring);
  } else {
    ptx::claim_registers<240>();
    consume<kSize, kRole>(p, shared, ring, warp / 4);
  }
}

}  // namespace

void launch_gradients_sm90(const Stream& stream, const AttentionGradientProblem& p) {
  for_each_role(p.forward.size, [&]<int kSize, Role kRole>() {
    const int items = p.items[OwnGradients<kSize, kRole>::kSide] * p.forward.kv_heads;
    stream.launch(gradient_kernel<kSize, kRole>,
                  {.x = std::min(items, stream.card().multiprocessors),
                   .threads = kThreads,
                   .shared_bytes = sizeof(Shared<kSize>)},
                  p);
  });
}

}  // namespace mxfour::cuda
