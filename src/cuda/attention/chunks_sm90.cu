// Chunks with wgmma: persistent blocks of one producer warp and three consumer groups of 64 rows.
//
// A group starts one tile's scores and the tile before's values together, and takes the softmax
// while the values' product runs. The groups take turns at starting theirs, so that two of them
// exponentiate while the third has the tensor cores.
#include "cuda/attention/chunk.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/reduce.cuh"
#include "cuda/ring.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kGroups = kGpuChunkRows / 64;
constexpr int kConsumers = 128 * kGroups;

template <int kSize>
struct Shared {
  using Layout = PageLayout<kSize>;
  static constexpr int kStages = kSize == 128 ? 2 : 3;

  char keys[kStages][Layout::kTilePages][Layout::kBytes];
  char values[kStages][Layout::kTilePages][Layout::kBytes + Layout::kValueOctetBytes];  // and ones
  char queries[kGroups][64 * kSize * 2];
  float4 earlier[kSize / 8 + 1][kConsumers];  // the folded spans
  Ring::Barriers barriers[2];
};

/// The block's share.
struct Work {
  int round = -1;
  int kv_head = 0;
  Chunk chunk = {};

  /// False after the last.
  __device__ __forceinline__ bool advance(const AttentionProblem& p) {
    const uint32_t item = back_and_forth(++round);
    if (item >= p.sizes.chunks * p.kv_heads) return false;
    kv_head = item % p.kv_heads;
    chunk = p.chunks()[item / p.kv_heads];
    return true;
  }
};

template <int kSize>
__device__ __forceinline__ void produce(const AttentionProblem& p, Ring keys, Ring values) {
  using Layout = PageLayout<kSize>;
  for (Work work; work.advance(p);) {
    const Chunk& chunk = work.chunk;
    const int kv_head = work.kv_head;
    const Reach<kSize> reach(p, chunk, chunk.first_row, chunk.end_row);
    const int32_t* pages = p.words + chunk.pages;
    // The consumers are still at the chunk before.
    for (int i = ptx::lane_id(); i < p.end_token(chunk); i += 32)
      ptx::prefetch(p.query(chunk.token + i, kv_head * p.group), p.group * kSize * 2);
    __syncwarp();
#pragma unroll 1
    for (int tile = reach.first_tile(); tile <= reach.last_tile(); ++tile) {
      const int own = pages[reach.nearest_page(tile * Layout::kTilePages +
                                               ptx::lane_id() % Layout::kTilePages)];
      const auto fill = [&](Ring& ring, int offset, int pitch) {
        auto copier = ring.acquire<ptx::BulkCopier>();
#pragma unroll 1
        for (int i = 0; i < Layout::kTilePages; ++i) {
          copier.copy(ring.address() + i * pitch,
                      p.page(__shfl_sync(~0U, own, i), kv_head) + offset, Layout::kBytes);
        }
        ring.publish(copier);
      };
      fill(keys, 0, Layout::kBytes);
      fill(values, kPageTokens * kSize, sizeof(Shared<kSize>::values[0][0]));
    }
  }
}

template <int kSize>
struct Consumer {
  using Layout = PageLayout<kSize>;
  static constexpr int kOctets = kSize / 8;
  static constexpr int kKeyOctets = Layout::kTileKeys / 8;
  static constexpr int kSpanTiles = kSpanKeys / Layout::kTileKeys;

  const AttentionProblem& p;
  Shared<kSize>& shared;
  Ring keys;
  Ring values;
  int group;
  Running<kOctets> running = {};
  float scores[kKeyOctets][4] = {};
  uint32_t weights[kKeyOctets / 2][4] = {};

  __device__ __forceinline__ OwnRows<kSize> rows_of(const Work& work) const {
    return {p, work.chunk, work.kv_head,
            work.chunk.first_row + static_cast<int>(threadIdx.x) / 32 * 16};
  }

  /// A chunk's queries load while the one before it ends.
  __device__ __forceinline__ void consume() {
    Work work;
    work.advance(p);
    share(rows_of(work).load());
    while (true) {
      const bool has_earlier = add_tiles(work);
      values.wait();
      start_values();
      const float2 sinks = rows_of(work).sinks();
      Work next = work;
      const bool goes_on = next.advance(p);
      const Queries<kSize> queries = rows_of(next).load();
      finish_values();
      if (has_earlier) follow_earlier();
      rows_of(work).close(running, sinks);
      if (!goes_on) return;
      share(queries);
      work = next;
    }
  }

  /// All but the last tile's values. Returns whether spans have been put away.
  __device__ __forceinline__ bool add_tiles(const Work& work) {
    const Reach<kSize> reach(p, work.chunk, work.chunk.first_row, work.chunk.end_row);
    const auto weigh_tile = [&](int tile, float(&largest)[2], float(&factors)[2]) {
      keys.release();
      if (reach.is_edge(tile)) {
        const OwnRows<kSize> rows = rows_of(work);
        mask(scores, tile * Layout::kTileKeys, {rows.position(0), rows.position(1)}, p.window);
      }
      softmax(scores, p.scale, largest, factors);
      ptx::pin(scores);
    };

    float factors[2];
    running.clear();
    keys.wait();
    start_scores();
    ptx::wgmma_wait();
    ptx::pin(scores);
    weigh_tile(reach.first_tile(), running.largest, factors);
    pack();

    bool has_earlier = false;
#pragma unroll 1
    for (int tile = reach.first_tile() + 1; tile <= reach.last_tile(); ++tile) {
      keys.wait();
      values.wait();
      take_turn([&] {
        start_scores();
        start_values();
      });
      ptx::wgmma_wait<1>();
      ptx::pin(scores);
      const bool begins_span = tile % kSpanTiles == 0 && p.has_spans();
      float largest[] = {begins_span ? kNoScore : running.largest[0],
                         begins_span ? kNoScore : running.largest[1]};
      weigh_tile(tile, largest, factors);
      if constexpr (kSize < 128) ptx::keep_order();  // or the wait comes before the softmax
      finish_values();
      if (begins_span) {
        if (has_earlier) follow_earlier();
        has_earlier = true;
        put_away();
      } else {
        running.rescale(factors);
      }
      running.largest[0] = largest[0];
      running.largest[1] = largest[1];
      pack();
    }
    return has_earlier;
  }

  /// Within a short window the groups are better left out of step.
  template <class Start>
  __device__ __forceinline__ void take_turn(const Start& start) const {
    if (p.has_spans()) ptx::wait_for_turn(group);
    start();
    if (p.has_spans()) ptx::pass_turn(group == kGroups - 1 ? 0 : group + 1);
  }

  __device__ __forceinline__ void share(Queries<kSize> queries) const {
    queries.turn(p);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x / 32 % 4 * 16 + 8 * half + ptx::lane_id() / 4;
      queries.heads[half].store(shared.queries[group] + Layout::key(row, 0), 128);
    }
    ptx::publish_to_copy_engine();
    ptx::sync_group(group);
  }

  __device__ __forceinline__ void start_scores() {
    const uint64_t a = ptx::describe(ptx::shared_address(shared.queries[group]), 128, kSize * 16);
    const uint64_t b = ptx::describe(keys.address(), 128, kSize * 16);
    ptx::pin(running.sums);
    ptx::pin(weights);
    ptx::wgmma_fence();
    ptx::wgmma_afresh(scores, a, b);
#pragma unroll
    for (int step = 1; step < kSize / 16; ++step) ptx::wgmma(scores, a + 16 * step, b + 16 * step);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void start_values() {
    const uint64_t b = ptx::describe(values.address(), 128, Layout::kValueOctetBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeyOctets / 2; ++step) {
      const int offset = step / 2 * sizeof(shared.values[0][0]) + Layout::value(step % 2 * 16, 0);
      ptx::wgmma_transposed(running.sums, weights[step], b + offset / 16);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_values() {
    ptx::wgmma_wait();
    ptx::pin(running.sums);
    ptx::pin(weights);
    values.release();
  }

  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int step = 0; step < kKeyOctets / 2; ++step) pack_weights(scores, step, weights[step]);
  }

  /// A total comes in two columns, so the largest score takes the place of one.
  __device__ __forceinline__ void put_away() {
    running.sums[kOctets][1] = running.largest[0];
    running.sums[kOctets][3] = running.largest[1];
#pragma unroll
    for (int j = 0; j <= kOctets; ++j) shared.earlier[j][threadIdx.x] = four_of(running.sums[j]);
    running.clear();
  }

  /// As Running::follow(), an octet at a time.
  __device__ __forceinline__ void follow_earlier() {
    const float4 last = shared.earlier[kOctets][threadIdx.x];
    const Merge top(last.y, running.largest[0]);
    const Merge bottom(last.w, running.largest[1]);
#pragma unroll
    for (int j = 0; j <= kOctets; ++j) {
      const float4 earlier = shared.earlier[j][threadIdx.x];
      float* sums = running.sums[j];
      sums[0] = top(earlier.x, sums[0]);
      sums[1] = top(earlier.y, sums[1]);
      sums[2] = bottom(earlier.z, sums[2]);
      sums[3] = bottom(earlier.w, sums[3]);
    }
    running.largest[0] = top.largest;
    running.largest[1] = bottom.largest;
  }
};

template <int kSize>
__global__ void __launch_bounds__(kConsumers + 128, 1)
    chunks_kernel(const __grid_constant__ AttentionProblem p) {
  using Memory = Shared<kSize>;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory);
  const Ring keys(ptx::shared_address(&shared.barriers[0]), ptx::shared_address(shared.keys),
                  Memory::kStages, sizeof shared.keys[0]);
  const Ring values(ptx::shared_address(&shared.barriers[1]), ptx::shared_address(shared.values),
                    Memory::kStages, sizeof shared.values[0]);
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp < Memory::kStages * Memory::Layout::kTilePages) {
    char* page = shared.values[0][0] + warp * sizeof shared.values[0][0];
    reinterpret_cast<uint4*>(page + Memory::Layout::kBytes)[ptx::lane_id()] = {kOnes, kOnes, kOnes,
                                                                               kOnes};
    ptx::publish_to_copy_engine();
  }
  keys.init<ptx::BulkCopier>(warp == 0, kConsumers / 32);
  values.init<ptx::BulkCopier>(warp == 0, kConsumers / 32);
  ptx::follow_previous_kernel();

  if (warp >= kConsumers / 32) {
    ptx::give_up_registers<32>();
    if (warp == kConsumers / 32) produce<kSize>(p, keys, values);
  } else {
    ptx::claim_registers<160>();
    Consumer<kSize> consumer{p, shared, keys, values, warp / 4};
    if (consumer.group == kGroups - 1) ptx::pass_turn(0);
    consumer.consume();
    if (consumer.group == 0) ptx::wait_for_turn(0);  // which the last group passed on
  }
}

}  // namespace

void launch_chunks_sm90(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    stream.launch(chunks_kernel<kSize>,
                  {.x = std::min(p.sizes.chunks * p.kv_heads, stream.card().multiprocessors),
                   .threads = kConsumers + 128,
                   .shared_bytes = sizeof(Shared<kSize>)},
                  p);
  });
}

}  // namespace mxfour::cuda
