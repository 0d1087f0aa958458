// Single tokens and short drafts: a block takes one KV head of a step, with the query heads as
// rows.
//
// It goes through the keys in rounds of a few tiles. The warps share a round's scores by keys and
// its values by columns, and scan the tiles' largest scores in between, so every sum has the order
// that it has in a chunk. Every block puts the new keys and values that it sees into its tiles,
// so none waits for the one that writes them to the pages.
#include "cuda/attention/softmax.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kTileWarps = 4;
constexpr int kTileThreads = 32 * kTileWarps;

struct Parameters : AttentionProblem {
  bool reads_early;  // nothing that may still be running writes the cache
  bool runs_ahead;
};

template <int kSize, int kTiles, int kStages>
struct StepBlock {
  using Layout = PageLayout<kSize>;
  static constexpr int kThreads = kTiles * kTileThreads;
  static constexpr int kOwnKeys = Layout::kTileKeys / kTileWarps;
  static constexpr int kValueWarps = kTiles > 1 && kSize > 32 ? 8 : 4;
  static constexpr int kOwnOctets = kSize / 8 / kValueWarps;
  using Sums = Running<kOwnOctets>;

  struct Shared {
    char tiles[kStages][kTiles][2][Layout::kTilePages][Layout::kBytes];
    uint4 weights[kTiles][Layout::kTileKeys / 16][32];
    float4 tops[kTiles][kStepRows];  // each warp's largest score
    bool is_last;
  };

  const Parameters& p;
  Shared& shared;
  Step step;
  int kv_head;
  int warp = ptx::uniform(threadIdx.x / 32);
  int own_tile = warp / kTileWarps;  // within a round
  int first_key = 0;                 // of the span at hand
  int last_key = 0;

  __device__ __forceinline__ void run() {
    if (!p.reads_early) ptx::follow_previous_kernel();
    begin_span(step.first_key);
    const float sinks[] = {p.sink(head(0)), p.sink(head(1))};
    const int64_t fresh = step.last_token - min(back(), step.fresh - 1);
    char* own_page = reinterpret_cast<char*>(page(own_position() / kPageTokens));
    const Bf16* sources[] = {p.query(step.token, head(0)), p.query(step.token, head(1)),
                             p.fresh(fresh, kv_head, 0), p.fresh(fresh, kv_head, 1)};
    if (p.reads_early) ptx::follow_previous_kernel();

    // Rotate.
    const auto turns = Head<kSize>::at(p.turns + int64_t{step.token} * kSize);
    Head<kSize> queries[] = {Head<kSize>::at(sources[0]), {}};
    Head<kSize> key{}, value{};
    if (p.group > 8) queries[1] = Head<kSize>::at(sources[1]);
    if (8 * warp < step.fresh) {
      key = Head<kSize>::at(sources[2]), value = Head<kSize>::at(sources[3]);
      key.turn(Head<kSize>::at(p.turns + fresh * kSize), p.key_gain, p.eps);
      contain(key, value);
    }
    queries[0].turn(turns, p.query_gain, p.eps);
    if (p.group > 8) queries[1].turn(turns, p.query_gain, p.eps);

    // Attend.
    Sums running;
    add_span(queries, key, value, running);
    while (last_key < step.last_key) {
      const Sums earlier = running;
      running.clear();
      __syncthreads();
      begin_span(last_key + 1);
      add_span(queries, key, value, running);
      running.follow(earlier);
    }
    if (step.stores != 0 && step.last_key == step.position && back() < step.fresh)
      put(key, value, own_page, own_page + Layout::kBytes);

    if (step.parts > 1) return share(running);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) < p.group && warp < kValueWarps)
        running.close(half, sinks[half], p.result(step.token, head(half)) + warp * kOwnOctets * 8);
    }
  }

  static __device__ __forceinline__ int row(int half) { return 8 * half + ptx::lane_id() / 4; }

  /// Rows past the group stand for its last head.
  __device__ __forceinline__ int head(int half) const {
    return kv_head * p.group + min(row(half), p.group - 1);
  }

  __device__ __forceinline__ int first_tile() const { return first_key / Layout::kTileKeys; }
  __device__ __forceinline__ int last_tile() const { return last_key / Layout::kTileKeys; }

  /// Four lanes hold each new key and value, counting back from the last.
  static __device__ __forceinline__ int back() { return threadIdx.x / 4; }
  __device__ __forceinline__ int own_position() const {
    return step.position - min(back(), step.fresh - 1);
  }

  __device__ __forceinline__ Bf16* page(int index) const {
    return p.page(__ldg(p.words + step.pages + index), kv_head);
  }

  __device__ __forceinline__ void begin_span(int key) {
    first_key = key;
    last_key = p.has_spans() ? min(step.last_key, key | (kSpanKeys - 1)) : step.last_key;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch(first_tile() + stage * kTiles, stage);
  }

  /// Each warp starts the copy of one page of a round, or of half a page. Values that do not exist
  /// become zeros, and such keys are masked whatever they are.
  __device__ __forceinline__ void fetch(int round_tile, int stage) const {
    constexpr int kParts = kTileWarps / Layout::kTilePages;
    constexpr int kBytes = Layout::kBytes / kParts;
    const int place = warp % kTileWarps / kParts;
    const int index = (round_tile + own_tile) * Layout::kTilePages + place;
    if (round_tile <= last_tile()) {
      const int nearest = max(first_key / kPageTokens, min(index, last_key / kPageTokens));
      const int offset = warp % kParts * kBytes + ptx::lane_id() * 16;
      const char* from = reinterpret_cast<const char*>(page(nearest)) + offset;
      const uint32_t to = ptx::shared_address(shared.tiles[stage][own_tile][0][place]) + offset;
      const int bytes = index == nearest ? 16 : 0;
#pragma unroll
      for (int at = 0; at < kBytes; at += 512) {
        ptx::copy_own<false>(to + at, from + at, bytes);
        ptx::copy_own<false>(to + sizeof shared.tiles[0][0][0] + at, from + Layout::kBytes + at,
                             bytes);
      }
    }
    ptx::close_group();
  }

  __device__ __forceinline__ void put(const Head<kSize>& key, const Head<kSize>& value, char* keys,
                                      char* values) const {
    const int place = own_position() % kPageTokens;
    key.store(keys + Layout::key(place, 0), 128);
    value.store(values + Layout::value(place, 0), Layout::kValueOctetBytes);
  }

  /// Brings a round's tiles up to date, whatever the pages have from the first new token on.
  __device__ __forceinline__ void mend(const Head<kSize>& key, const Head<kSize>& value, int tile,
                                       int stage) const {
    const auto is_here = [&](int position) {
      const auto ahead = static_cast<uint32_t>(position / Layout::kTileKeys - tile);
      return position <= last_key && ahead < kTiles;
    };
    const auto page_of = [&](int position, int which) {
      return shared.tiles[stage][position / Layout::kTileKeys - tile][which]
                         [position / kPageTokens % Layout::kTilePages];
    };
    if (is_here(step.position))
      clear_values<kSize>(page_of(step.position, 1), step.position % kPageTokens + 1);
    if (back() < step.fresh && is_here(own_position()))
      put(key, value, page_of(own_position(), 0), page_of(own_position(), 1));
    __syncthreads();
  }

  __device__ __forceinline__ void add_span(const Head<kSize> (&queries)[2], const Head<kSize>& key,
                                           const Head<kSize>& value, Sums& running) const {
#pragma unroll 1
    for (int tile = first_tile(), stage = 0; tile <= last_tile(); tile += kTiles) {
      if (tile > first_tile()) {
        __syncthreads();
        fetch(tile + (kStages - 1) * kTiles, stage == 0 ? kStages - 1 : stage - 1);
      }
      ptx::wait_for_groups<kStages - 1>();
      __syncthreads();
      if (step.position - step.fresh + 1 < (tile + kTiles) * Layout::kTileKeys)
        mend(key, value, tile, stage);
      add_round(queries, tile, stage, running);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

  __device__ __forceinline__ void add_round(const Head<kSize> (&queries)[2], int tile, int stage,
                                            Sums& running) const {
    // Score. The span's end hides keys as the token's position does.
    const int quarter = warp % kTileWarps;
    float scores[kOwnKeys / 8][4] = {};
    score(queries,
          ptx::shared_address(shared.tiles[stage][own_tile]) + Layout::key(quarter * kOwnKeys, 0),
          scores);
    mask(scores, tile * Layout::kTileKeys + warp * kOwnKeys, {last_key, last_key},
         last_key - first_key + 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = largest_of(scores, half);
      if (ptx::lane_id() % 4 == 0)
        reinterpret_cast<float*>(&shared.tops[own_tile][row(half)])[quarter] = top;
    }
    __syncthreads();

    // Weigh.
    float factors[kTiles][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own_largest = 0;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const float4 tops = shared.tops[i][row(half)];
        const float top = fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
        factors[i][half] = raise(running.largest[half], top, p.scale);
        if (i == own_tile) own_largest = running.largest[half];
      }
      weigh(scores, half, p.scale, own_largest);
    }
#pragma unroll
    for (int i = 0; i < kOwnKeys / 16; ++i) {
      uint32_t a[4];
      pack_weights(scores, i, a);
      shared.weights[own_tile][quarter * kOwnKeys / 16 + i][ptx::lane_id()] = {a[0], a[1], a[2],
                                                                               a[3]};
    }
    __syncthreads();

    // Sum the values.
    if (warp >= kValueWarps) return;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      running.rescale(factors[i]);
#pragma unroll
      for (int place = 0; place < Layout::kTilePages; ++place) {
        const uint4 first = shared.weights[i][2 * place][ptx::lane_id()];
        const uint4 second = shared.weights[i][2 * place + 1][ptx::lane_id()];
        add_page<kSize>(
            {{first.x, first.y, first.z, first.w}, {second.x, second.y, second.z, second.w}},
            ptx::shared_address(shared.tiles[stage][i][1][place]) +
                Layout::value(0, warp * kOwnOctets),
            running.sums);
      }
    }
  }

  __device__ __forceinline__ float* partial(int part, int head) const {
    return p.partials + (int64_t{step.partial + part} * p.heads + head) * partial_floats(kSize);
  }

  /// Leaves one span's sums. The block that leaves the last of them folds them all.
  __device__ __forceinline__ void share(const Sums& running) const {
    const int part = step.first_key / kSpanKeys - p.first_key(step.position) / kSpanKeys;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= p.group || warp >= kValueWarps) continue;
      auto* to = reinterpret_cast<float2*>(partial(part, head(half)));
#pragma unroll
      for (int j = 0; j < kOwnOctets; ++j) {
        to[(warp * kOwnOctets + j) * 4 + ptx::lane_id() % 4] = {running.sums[j][2 * half],
                                                                running.sums[j][2 * half + 1]};
      }
      if (warp == 0 && ptx::lane_id() % 4 == 0)
        to[kSize / 2] = {running.largest[half], running.total(half)};
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      auto* counter = reinterpret_cast<uint32_t*>(p.words + step.counters + kv_head);
      shared.is_last = ptx::count_arrival(counter, step.parts);
    }
    __syncthreads();
    if (shared.is_last) fold();
  }

  /// The parts come through shared memory, as many at once as the tiles have room for.
  __device__ __forceinline__ void fold() const {
    constexpr int kFloats = partial_floats(kSize);
    constexpr int kOwn = ceil_div(kStepRows * kSize / 4, kThreads);
    const auto* room = reinterpret_cast<const float*>(shared.tiles);
    const int part_floats = p.group * kFloats;
    const int most = sizeof shared.tiles / 4 / part_floats;
    float largest[kOwn], totals[kOwn] = {};
    float4 sums[kOwn] = {};
    for (float& each : largest) each = kNoScore;
    for (int first = 0; first < step.parts; first += most) {
      const int count = min(most, step.parts - first);
      __syncthreads();
      for (int part = warp; part < count; part += kThreads / 32) {
        const float* from = partial(first + part, kv_head * p.group);
        for (int at = ptx::lane_id() * 4; at < part_floats; at += 128)
          ptx::copy_own<false>(ptx::shared_address(room + part * part_floats + at), from + at, 16);
      }
      ptx::close_group();
      ptx::wait_for_groups<0>();
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int at = (i * kThreads + threadIdx.x) * 4;
        if (at >= p.group * kSize) break;
#pragma unroll 8
        for (int part = 0; part < count; ++part) {
          const float* from = room + part * part_floats + at / kSize * kFloats;
          const float4 own = *reinterpret_cast<const float4*>(from + at % kSize);
          const Merge merge(largest[i], from[kSize]);
          largest[i] = merge.largest;
          totals[i] = merge(totals[i], from[kSize + 1]);
          sums[i] = {merge(sums[i].x, own.x), merge(sums[i].y, own.y), merge(sums[i].z, own.z),
                     merge(sums[i].w, own.w)};
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int at = (i * kThreads + threadIdx.x) * 4;
      if (at >= p.group * kSize) break;
      const int own = kv_head * p.group + at / kSize;
      const float factor = closing_factor(largest[i], totals[i], p.sink(own));
      *reinterpret_cast<uint2*>(p.result(step.token, own) + at % kSize) = {
          pack_bf16(sums[i].x * factor, sums[i].y * factor),
          pack_bf16(sums[i].z * factor, sums[i].w * factor)};
    }
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kThreads == kTileThreads ? 3 : 1)
    steps_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(128) char memory[];
  if (p.runs_ahead) ptx::start_next_kernel();
  const int index = blockIdx.x / p.kv_heads;
  const Step step = p.steps()[index];
  if (index >= p.header().steps) return ptx::follow_previous_kernel();
  Block{p, *reinterpret_cast<Block::Shared*>(memory), step,
        static_cast<int>(blockIdx.x % p.kv_heads)}
      .run();
}

template <int kSize, int kTiles, int kStages>
bool try_launch(const Stream& stream, const AttentionProblem& p) {
  using Block = StepBlock<kSize, kTiles, kStages>;
  constexpr int kBytes = sizeof(typename Block::Shared);
  if (kBytes > stream.card().shared_bytes) return false;
  const bool is_alone = p.sizes.chunks == 0;
  stream.launch(steps_kernel<Block>,
                {.x = int64_t{p.sizes.steps} * p.kv_heads,
                 .threads = Block::kThreads,
                 .shared_bytes = kBytes},
                Parameters{p, is_alone, is_alone && stream.runs_ahead()});
  return true;
}

}  // namespace

/// Few blocks hold all that they can before the queries come. Many share an SM and take turns.
void launch_steps(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    const bool are_few = p.sizes.steps * p.kv_heads <= stream.card().multiprocessors;
    if (are_few && p.window <= PageLayout<kSize>::kTileKeys && try_launch<kSize, 2, 1>(stream, p))
      return;
    if (are_few && try_launch<kSize, 3, 2>(stream, p)) return;
    try_launch<kSize, 1, 2>(stream, p);
  });
}

}  // namespace mxfour::cuda
