// Chunks with mma.sync: a block takes 64 rows of one KV head, and copies the next tile meanwhile.
#include "cuda/attention/chunk.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockRows = 64;
constexpr int kParts = kGpuChunkRows / kBlockRows;

template <int kSize>
constexpr int kStageBytes = 2 * PageLayout<kSize>::kTilePages* PageLayout<kSize>::kBytes;

/// Starts a block's copy of one page of a tile. A stage has all the keys, and then the values.
template <int kSize>
__device__ __forceinline__ void copy_page(uint32_t stage, int place, const Bf16* page) {
  using Layout = PageLayout<kSize>;
  const uint32_t to = stage + place * Layout::kBytes + threadIdx.x * 16;
  const char* from = reinterpret_cast<const char*>(page) + threadIdx.x * 16;
#pragma unroll
  for (int at = 0; at < Layout::kBytes; at += kThreads * 16) {
    ptx::copy_own<false>(to + at, from + at, 16);
    ptx::copy_own<false>(to + Layout::kTilePages * Layout::kBytes + at, from + Layout::kBytes + at,
                         16);
  }
}

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    chunks_kernel(const __grid_constant__ AttentionProblem p) {
  using Layout = PageLayout<kSize>;
  extern __shared__ __align__(128) char memory[];
  const Chunk chunk = p.chunks()[blockIdx.x / kParts / p.kv_heads];
  const int kv_head = blockIdx.x / kParts % p.kv_heads;
  const int first_row = chunk.first_row + blockIdx.x % kParts * kBlockRows;
  ptx::follow_previous_kernel();
  if (first_row >= chunk.end_row) return;

  const Reach<kSize> reach(p, chunk, first_row, min(first_row + kBlockRows, chunk.end_row));
  const auto stage_of = [&](int tile) {
    return ptx::shared_address(memory) + tile % 2 * kStageBytes<kSize>;
  };
  const auto fetch = [&](int tile) {
#pragma unroll
    for (int i = 0; i < Layout::kTilePages; ++i) {
      const int page = p.words[chunk.pages + reach.nearest_page(tile * Layout::kTilePages + i)];
      copy_page<kSize>(stage_of(tile), i, p.page(page, kv_head));
    }
    ptx::close_group();
  };
  fetch(reach.first_tile());

  const OwnRows<kSize> rows{p, chunk, kv_head, first_row + static_cast<int>(threadIdx.x) / 32 * 16};
  const int positions[] = {rows.position(0), rows.position(1)};
  Queries<kSize> queries = rows.load();
  queries.turn(p);
  Running<kSize / 8> running, earlier;
#pragma unroll 1
  for (int tile = reach.first_tile(); tile <= reach.last_tile(); ++tile) {
    ptx::wait_for_groups<0>();
    __syncthreads();
    if (tile < reach.last_tile()) fetch(tile + 1);
    if (p.has_spans() && tile % (kSpanKeys / Layout::kTileKeys) == 0) {
      running.follow(earlier);
      earlier = running;
      running.clear();
    }

    float scores[Layout::kTileKeys / 8][4] = {};
    score(queries.heads, stage_of(tile), scores);
    if (reach.is_edge(tile)) mask(scores, tile * Layout::kTileKeys, positions, p.window);
    float factors[2];
    softmax(scores, p.scale, running.largest, factors);
    running.rescale(factors);
#pragma unroll
    for (int i = 0; i < Layout::kTilePages; ++i) {
      uint32_t weights[2][4];
      pack_weights(scores, 2 * i, weights[0]);
      pack_weights(scores, 2 * i + 1, weights[1]);
      add_page<kSize>(weights, stage_of(tile) + (Layout::kTilePages + i) * Layout::kBytes,
                      running.sums);
    }
  }
  running.follow(earlier);
  rows.close(running, rows.sinks());
}

}  // namespace

void launch_chunks_sm80(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    stream.launch(chunks_kernel<kSize>,
                  {.x = int64_t{p.sizes.chunks} * p.kv_heads * kParts,
                   .threads = kThreads,
                   .shared_bytes = 2 * kStageBytes<kSize>},
                  p);
  });
}

}  // namespace mxfour::cuda
