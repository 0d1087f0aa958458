// Attention for a prompt: rotate its keys, attend, and only then store them, since in a ring they
// overwrite keys that its first tokens need.
#include <algorithm>

#include "cuda/decoding/tile.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = 16 * kWarps;  // each is one head of one token
constexpr int kStages = 3;

/// Four lanes for each key.
template <int kSize, bool kStores>
__global__ void __launch_bounds__(kThreads) keys_kernel(const AttentionProblem p) {
  using Row = Pairs<kSize>;
  const int index = blockIdx.x * (kThreads / 4) + threadIdx.x / 4;
  const int token = p.tokens - 1 - index / p.kv_heads;
  const int head = index % p.kv_heads;
  ptx::follow_previous_kernel();
  if (token < (kStores ? max(0, p.tokens - p.slots) : 0)) return;
  const Row key = Row::at(p.fresh(token, head, 0));
  if constexpr (kStores) {
    Bf16* slot = p.cached(0, head, p.start + token);
    Row::at(p.fresh(token, head, 1)).store(slot + kSize);
    key.store(slot);
  } else {
    key.rotated(Row::at(p.turns + (p.start + token) * kSize)).store(p.fresh(token, head, 0));
  }
}

/// The last rows have the most keys, so they go first.
template <int kSize>
__global__ void __launch_bounds__(kThreads, 3) prompt_kernel(const AttentionProblem p) {
  using Row = Pairs<kSize>;
  extern __shared__ uint4 raw[];
  auto* tiles = reinterpret_cast<KeyTile<kSize>*>(raw);
  const int group = p.group();
  const int kv_head = blockIdx.x % p.kv_heads;
  const int first_row = (gridDim.x - 1 - blockIdx.x) / p.kv_heads * kRows;
  const int last_row = min(first_row + kRows, p.tokens * group) - 1;
  const int low = p.first_key(p.start + first_row / group);
  const int high = p.start + last_row / group;
  const int first = low / kTileKeys;
  const int last = high / kTileKeys;
  const auto own_row = [&](int r) {
    return first_row + threadIdx.x / 32 * 16 + 8 * r + ptx::lane_id() / 4;
  };
  const auto fetch = [&](int index) {
    const int key = index * kTileKeys;
    const auto copy = [&](const auto& source) {
      tiles[index % kStages].template fetch<kThreads>(threadIdx.x, low - key, high + 1 - key,
                                                      source);
    };
    const auto fresh = [&](int i, int column) {
      return p.fresh(key + i - p.start, kv_head, column / kSize) + column % kSize;
    };
    if (index <= last && key >= p.start) {
      copy(fresh);
    } else if (index <= last) {
      const CachedTile cached(p, 0, kv_head, key);
      copy([&](int i, int column) {
        return key + i < p.start ? cached.at(i) + column : fresh(i, column);
      });
    }
    ptx::close_group();
  };
  ptx::follow_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) fetch(first + i);

  Queries<kSize> queries;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = min(own_row(r), last_row);
    const int position = p.start + row / group;
    queries.rows[r] = Row::at(p.query(row / group, kv_head * group + row % group))
                          .rotated(Row::at(p.turns + position * kSize));
    queries.low[r] = p.first_key(position);
    queries.high[r] = position;
  }

  const float scale = p.scale();
  Partial<kSize> span;
  Partial<kSize> all;
#pragma unroll 1
  for (int index = first; index <= last; ++index) {
    ptx::wait_for_groups<kStages - 2>();
    __syncthreads();
    fetch(index + kStages - 1);
    span.merge(queries.attend(tiles[index % kStages], index * kTileKeys, scale));
    if (index == last || (index + 1) % kSpanTiles == 0) {
      all.merge(span);
      span = {};
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = own_row(r);
    if (row > last_row) return;
    const int head = kv_head * group + row % group;
    const float factor = closing_factor(all.largest[r], all.total[r], p.sinks[head]);
    Row out;
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i)
      out.words[i] = pack_bf16(all.sums[i][2 * r] * factor, all.sums[i][2 * r + 1] * factor);
    out.store(p.result(row / group, head));
  }
}

template <int kSize>
void launch(const Stream& stream, const AttentionProblem& p) {
  const auto for_keys = [&](int tokens) {
    return Stream::Grid{.x = ceil_div(int64_t{tokens} * p.kv_heads, kThreads / 4),
                        .threads = kThreads};
  };
  stream.launch(keys_kernel<kSize, false>, for_keys(p.tokens), p);
  stream.launch(prompt_kernel<kSize>,
                {.x = ceil_div(p.tokens * p.group(), kRows) * p.kv_heads,
                 .threads = kThreads,
                 .shared_bytes = kStages * sizeof(KeyTile<kSize>)},
                p);
  stream.launch(keys_kernel<kSize, true>, for_keys(std::min(p.tokens, p.slots)), p);
}

}  // namespace

void attend_prompt(const Stream& stream, const AttentionProblem& problem) {
  (problem.size == 64 ? launch<64> : launch<32>)(stream, problem);
}

}  // namespace mxfour::cuda
