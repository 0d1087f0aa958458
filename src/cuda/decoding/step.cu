// Attention for one token of each sequence: a block for each span, and a kernel to merge the spans.
#include "cuda/decoding/tile.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 32 * kSpanTiles;

struct Parameters {
  AttentionProblem problem;
  float* spans;  // [sequence][head][span], each its sums, its largest score and its total
  bool runs_ahead;
};

/// One column of a row's parts.
template <int kSize>
struct Column {
  float largest = kNoScore;
  float total = 0;
  float sum = 0;

  static __device__ __forceinline__ Column at(const float* part, int column) {
    return {part[kSize], part[kSize + 1], part[column]};
  }

  __device__ __forceinline__ void merge(const Column& other) {
    const Merge both(largest, other.largest);
    *this = {both.largest, both(total, other.total), both(sum, other.sum)};
  }
};

/// The cached keys are on their way while the projection before this kernel still runs.
template <int kSize>
__global__ void __launch_bounds__(kThreads) span_kernel(const Parameters parameters) {
  using Row = Pairs<kSize>;
  using Parts = float[kMaxGroup][kSize + 2];
  extern __shared__ uint4 raw[];
  auto* tiles = reinterpret_cast<KeyTile<kSize>*>(raw);
  const auto& [p, spans, runs_ahead] = parameters;
  const int warp = threadIdx.x / 32;
  const int g = ptx::lane_id() / 4;
  const int group = p.group();
  const int kv_head = blockIdx.y;
  const int sequence = blockIdx.z;
  const int position = __ldcg(p.positions + sequence);
  const int low = p.first_key(position);
  const int span = low / kSpanKeys + blockIdx.x;
  if (position >= p.limit || span * kSpanKeys > position) return ptx::follow_previous_kernel();

  const int first = span * kSpanKeys + warp * kTileKeys;
  const bool has_keys = first <= position && first + kTileKeys > low;
  KeyTile<kSize>& tile = tiles[warp];
  if (has_keys) {
    const CachedTile cached(p, sequence, kv_head, first);
    tile.template fetch<32>(ptx::lane_id(), low - first, position - first,
                            [&](int key, int column) { return cached.at(key) + column; });
  }
  ptx::close_group();
  const Row turn = Row::at(p.turns + position * kSize);
  ptx::follow_previous_kernel();

  Partial<kSize> part;
  if (has_keys) {
    Queries<kSize> queries{{}, {low, low}, {position, position}};
    const Row own = Row::at(p.fresh(sequence, kv_head, g % 2));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int head = kv_head * group + min(8 * r + g, group - 1);
      queries.rows[r] = Row::at(p.query(sequence, head)).rotated(turn);
    }
    ptx::wait_for_groups<0>();
    __syncwarp();
    if (position < first + kTileKeys && g < 2) {  // the token's own key and value
      const Row stored = g == 0 ? own.rotated(turn) : own;
      stored.store(tile.rows[position - first] + g * kSize);
      stored.store(p.cached(sequence, kv_head, position) + g * kSize);
    }
    __syncwarp();
    part = queries.attend(tile, first, p.scale());
    __syncwarp();
  }

  // Each warp leaves its part where its tile was.
  const auto parts_of = [&](int index) -> Parts& {
    return *reinterpret_cast<Parts*>(tiles + index);
  };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    auto* row = reinterpret_cast<float2*>(parts_of(warp)[8 * r + g]);
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i)
      row[4 * i + ptx::lane_id() % 4] = {part.sums[i][2 * r], part.sums[i][2 * r + 1]};
    if (ptx::lane_id() % 4 == 0) row[kSize / 2] = {part.largest[r], part.total[r]};
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < group * kSize; i += kThreads) {
    Column<kSize> all;
#pragma unroll
    for (int t = 0; t < kSpanTiles; ++t) all.merge(all.at(parts_of(t)[i / kSize], i % kSize));
    const int64_t head = sequence * p.heads + kv_head * group + i / kSize;
    float* out = spans + (head * gridDim.x + blockIdx.x) * (kSize + 2);
    out[i % kSize] = all.sum;
    if (i % kSize < 2) out[kSize + i % kSize] = i % kSize == 0 ? all.largest : all.total;
  }
}

template <int kSize>
__global__ void __launch_bounds__(kSize) merge_kernel(const Parameters parameters) {
  constexpr int kBatch = 16;  // loads in flight
  const auto& [p, spans, runs_ahead] = parameters;
  if (runs_ahead) ptx::start_next_kernel();
  const int head = blockIdx.x;
  const int sequence = blockIdx.y;
  const int position = __ldcg(p.positions + sequence);
  const float sink = p.sinks[head];
  ptx::follow_previous_kernel();

  Bf16& out = p.result(sequence, head)[threadIdx.x];
  if (position < 0 || position >= p.limit) return assign(out, position < 0 ? 0 : quiet_nan());
  const int count = position / kSpanKeys - p.first_key(position) / kSpanKeys + 1;
  const float* own = spans + int64_t{sequence * p.heads + head} * p.spans() * (kSize + 2);
  Column<kSize> all;
  for (int first = 0; first < count; first += kBatch) {
    Column<kSize> parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) parts[i] = all.at(own + (first + i) * (kSize + 2), threadIdx.x);
    }
#pragma unroll
    for (const auto& part : parts) all.merge(part);
  }
  assign(out, all.sum * closing_factor(all.largest, all.total, sink));
}

template <int kSize>
void launch(const Stream& stream, const Parameters& parameters) {
  const AttentionProblem& p = parameters.problem;
  stream.launch(span_kernel<kSize>,
                {p.spans(), p.kv_heads, p.tokens, kThreads, kSpanTiles * sizeof(KeyTile<kSize>)},
                parameters);
  stream.launch(merge_kernel<kSize>, {.x = p.heads, .y = p.tokens, .threads = kSize}, parameters);
}

}  // namespace

void attend(const AttentionProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  if (problem.positions == nullptr) return attend_prompt(stream, problem);
  (problem.size == 64
       ? launch<64>
       : launch<32>)(stream, {problem, reinterpret_cast<float*>(context.workspace.data()),
                              stream.runs_ahead()});
}

}  // namespace mxfour::cuda
