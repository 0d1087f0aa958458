// One new token a sequence: a block takes one KV head of a step, with the query heads as rows.
//
// Its four warps share a tile's scores by keys and its values by columns, so that every sum has the
// order that it has in a chunk. The token's own key and value go to the page and into the tile.
#include "cuda/attention/softmax.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

struct Parameters : AttentionProblem {
  bool reads_early;  // nothing that may still be running writes the cache
  bool runs_ahead;
};

template <int kSize, int kStages>
struct Shared {
  using Layout = PageLayout<kSize>;

  char stages[kStages][2][Layout::kTilePages][Layout::kBytes];
  uint4 weights[Layout::kTileKeys / 16][32];
  float4 tops[kStepRows];  // each warp's largest score
  bool is_last;
};

template <int kSize, int kStages>
struct StepBlock {
  using Layout = PageLayout<kSize>;
  static constexpr int kOwnKeys = Layout::kTileKeys / kWarps;
  static constexpr int kOwnOctets = kSize / 8 / kWarps;  // of columns
  using Sums = Running<kOwnOctets>;

  const Parameters& p;
  Shared<kSize, kStages>& shared;
  Step step;
  int kv_head;
  int warp = threadIdx.x / 32;
  int first_tile = step.first_key / Layout::kTileKeys;
  int last_tile = step.last_key / Layout::kTileKeys;

  __device__ __forceinline__ void run() {
    if (!p.reads_early) ptx::follow_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) fetch(first_tile + i, i);
    const float sinks[] = {p.sink(head(0)), p.sink(head(1))};
    char* own_page = reinterpret_cast<char*>(page(step.position / kPageTokens));
    if (p.reads_early) ptx::follow_previous_kernel();

    // Rotate.
    const auto turns = Head<kSize>::at(p.turns + int64_t{step.token} * kSize);
    Head<kSize> queries[] = {Head<kSize>::at(p.query(step.token, head(0))),
                             Head<kSize>::at(p.query(step.token, head(1)))};
    auto key = Head<kSize>::at(p.fresh(step.token, kv_head, 0));
    auto value = Head<kSize>::at(p.fresh(step.token, kv_head, 1));
    queries[0].turn(turns, p.query_gain, p.eps);
    if (p.group > 8) queries[1].turn(turns, p.query_gain, p.eps);
    if (warp == 0) key.turn(turns, p.key_gain, p.eps);
    contain(key, value);

    // Attend.
    Sums running, earlier;
#pragma unroll 1
    for (int tile = first_tile, stage = 0; tile <= last_tile; ++tile) {
      ptx::wait_for_groups<kStages - 2>();
      __syncthreads();
      if (tile > first_tile) fetch(tile - 1 + kStages, stage == 0 ? kStages - 1 : stage - 1);
      if (tile == step.position / Layout::kTileKeys) {
        const int place = step.position / kPageTokens % Layout::kTilePages;
        put(key, value, shared.stages[stage][0][place], shared.stages[stage][1][place]);
        __syncthreads();
      }
      if (tile % (kSpanKeys / Layout::kTileKeys) == 0 && tile > first_tile && p.has_spans()) {
        running.follow(earlier);
        earlier = running;
        running.clear();
      }
      add_tile(queries, tile, stage, running);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    running.follow(earlier);
    if (step.last_key == step.position) put(key, value, own_page, own_page + Layout::kBytes);

    if (step.parts > 1) return share(running);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) < p.group)
        running.close(half, sinks[half], p.result(step.token, head(half)) + warp * kOwnOctets * 8);
    }
  }

  static __device__ __forceinline__ int row(int half) { return 8 * half + ptx::lane_id() / 4; }

  /// Rows past the group repeat its last head.
  __device__ __forceinline__ int head(int half) const {
    return kv_head * p.group + min(row(half), p.group - 1);
  }

  __device__ __forceinline__ bool has_page(int index) const {
    return index >= step.first_key / kPageTokens && index <= step.last_key / kPageTokens;
  }

  __device__ __forceinline__ Bf16* page(int index) const {
    return p.page(__ldg(p.words + step.pages + index), kv_head);
  }

  __device__ __forceinline__ void fetch(int tile, int stage) const {
    const Bf16* pages[Layout::kTilePages];
#pragma unroll
    for (int i = 0; i < Layout::kTilePages; ++i) {
      const int index = tile * Layout::kTilePages + i;
      pages[i] = has_page(index) ? page(index) : nullptr;
    }
#pragma unroll
    for (int i = 0; i < Layout::kTilePages; ++i) {
      if (has_page(tile * Layout::kTilePages + i))
        copy_page<kSize, kThreads>(ptx::shared_address(shared.stages[stage]), i, pages[i]);
    }
    ptx::close_group();
  }

  __device__ __forceinline__ void put(const Head<kSize>& key, const Head<kSize>& value, char* keys,
                                      char* values) const {
    const int place = step.position % kPageTokens;
    if (place == 0) clear_values<kSize>(values, 1);
    if (threadIdx.x >= 4) return;
    key.store(keys + Layout::key(place, 0), 128);
    value.store(values + Layout::value(place, 0), Layout::kValueOctetBytes);
  }

  __device__ __forceinline__ void add_tile(const Head<kSize> (&queries)[2], int tile, int stage,
                                           Sums& running) const {
    const uint32_t keys = ptx::shared_address(shared.stages[stage]);
    float scores[kOwnKeys / 8][4] = {};
    score(queries, keys + Layout::key(warp * kOwnKeys, 0), scores);
    mask(scores, tile * Layout::kTileKeys + warp * kOwnKeys, {step.position, step.position},
         p.window);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = largest_of(scores, half);
      if (ptx::lane_id() % 4 == 0) reinterpret_cast<float*>(shared.tops + row(half))[warp] = top;
    }
    __syncthreads();

    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 tops = shared.tops[row(half)];
      const float top = fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
      factors[half] = weigh(scores, half, top, p.scale, running.largest[half]);
    }
#pragma unroll
    for (int i = 0; i < kOwnKeys / 16; ++i) {
      uint32_t a[4];
      pack_weights(scores, i, a);
      shared.weights[warp * kOwnKeys / 16 + i][ptx::lane_id()] = {a[0], a[1], a[2], a[3]};
    }
    running.rescale(factors);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < Layout::kTilePages; ++i) {
      if (!has_page(tile * Layout::kTilePages + i)) continue;
      uint32_t weights[2][4];
      ptx::load_shared(ptx::shared_address(&shared.weights[2 * i][ptx::lane_id()]), weights[0]);
      ptx::load_shared(ptx::shared_address(&shared.weights[2 * i + 1][ptx::lane_id()]), weights[1]);
      add_page<kSize>(
          weights,
          keys + (Layout::kTilePages + i) * Layout::kBytes + Layout::value(0, warp * kOwnOctets),
          running.sums);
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
      if (row(half) >= p.group) continue;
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
      __threadfence();
      auto* counter = reinterpret_cast<unsigned*>(p.words + step.counters + kv_head);
      shared.is_last = atomicInc(counter, step.parts - 1) == step.parts - 1;  // and back to 0
      __threadfence();
    }
    __syncthreads();
    if (!shared.is_last) return;
    for (int at = threadIdx.x * 4; at < p.group * kSize; at += kThreads * 4)
      fold(kv_head * p.group + at / kSize, at % kSize);
  }

  __device__ __forceinline__ void fold(int head, int column) const {
    constexpr int kBatch = 12;  // loads in flight
    float largest = kNoScore;
    float total = 0;
    float4 sums{};
    for (int first = 0; first < step.parts; first += kBatch) {
      float4 parts[kBatch];
      float2 ends[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* from = partial(min(first + i, step.parts - 1), head);
        parts[i] = __ldcg(reinterpret_cast<const float4*>(from + column));
        ends[i] = __ldcg(reinterpret_cast<const float2*>(from + kSize));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= step.parts) break;
        const Merge merge(largest, ends[i].x);
        largest = merge.largest;
        total = merge(total, ends[i].y);
        sums = {merge(sums.x, parts[i].x), merge(sums.y, parts[i].y), merge(sums.z, parts[i].z),
                merge(sums.w, parts[i].w)};
      }
    }
    const float factor = closing_factor(largest, total, p.sink(head));
    *reinterpret_cast<uint2*>(p.result(step.token, head) + column) = {
        pack_bf16(sums.x * factor, sums.y * factor), pack_bf16(sums.z * factor, sums.w * factor)};
  }
};

template <int kSize, int kStages>
__global__ void __launch_bounds__(kThreads) steps_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(128) char memory[];
  if (p.runs_ahead) ptx::start_next_kernel();
  const int index = blockIdx.x / p.kv_heads;
  const Step step = p.steps()[index];
  if (index >= p.header().steps) return ptx::follow_previous_kernel();
  StepBlock<kSize, kStages>{p, *reinterpret_cast<Shared<kSize, kStages>*>(memory), step,
                            static_cast<int>(blockIdx.x % p.kv_heads)}
      .run();
}

template <int kSize, int kStages>
bool try_launch(const Stream& stream, const AttentionProblem& p) {
  constexpr int kBytes = sizeof(Shared<kSize, kStages>);
  if (kBytes > stream.card().shared_bytes) return false;
  const bool is_alone = p.sizes.chunks == 0;
  stream.launch(
      steps_kernel<kSize, kStages>,
      {.x = int64_t{p.sizes.steps} * p.kv_heads, .threads = kThreads, .shared_bytes = kBytes},
      Parameters{p, is_alone, is_alone && stream.runs_ahead()});
  return true;
}

}  // namespace

/// Few blocks hold all that they can before the queries come. Many share an SM and take turns.
void launch_steps(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    const bool is_short = p.window <= PageLayout<kSize>::kTileKeys;
    const bool are_few = 3 * p.sizes.steps * p.kv_heads <= stream.card().multiprocessors;
    if (!is_short && are_few && try_launch<kSize, 6>(stream, p)) return;
    if (!is_short && try_launch<kSize, 3>(stream, p)) return;
    try_launch<kSize, 2>(stream, p);
  });
}

}  // namespace mxfour::cuda
