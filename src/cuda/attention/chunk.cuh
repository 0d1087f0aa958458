// What the kernels for chunks share: which keys some rows need, and a lane's two rows.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace mxfour::cuda {

/// The keys of a chunk's rows from `first_row` to `end_row`.
template <int kSize>
struct Reach {
  static constexpr uint32_t kTileKeys = PageLayout<kSize>::kTileKeys;

  int first_key;
  int last_key;
  int first_common;  // every row sees the keys from here
  int last_common;   // to here

  __device__ __forceinline__ Reach(const AttentionProblem& p, const Chunk& chunk, int first_row,
                                   int end_row)
      : last_key(chunk.position + p.token_of(end_row - 1)),
        last_common(chunk.position + p.token_of(first_row)) {
    first_key = p.first_key(last_common);
    first_common = p.first_key(last_key);
  }

  [[nodiscard]] __device__ __forceinline__ int first_tile() const { return first_key / kTileKeys; }
  [[nodiscard]] __device__ __forceinline__ int last_tile() const { return last_key / kTileKeys; }

  [[nodiscard]] __device__ __forceinline__ bool is_edge(int tile) const {
    return tile * kTileKeys < first_common || (tile + 1) * kTileKeys - 1 > last_common;
  }

  /// A page that may not exist gives way to one that does, whose values are finite.
  [[nodiscard]] __device__ __forceinline__ int nearest_page(int page) const {
    return max(first_key / kPageTokens, min(page, last_key / kPageTokens));
  }
};

template <int kSize>
struct Queries {
  Head<kSize> heads[2];
  Head<kSize> turns[2];

  __device__ __forceinline__ void turn(const AttentionProblem& p) {
#pragma unroll
    for (int half = 0; half < 2; ++half) heads[half].turn(turns[half], p.query_gain, p.eps);
  }
};

/// Rows g and g + 8 of a warp's 16. Those past the chunk's end repeat its last row.
template <int kSize>
struct OwnRows {
  const AttentionProblem& p;
  const Chunk& chunk;
  int kv_head;
  int first;  // the warp's

  [[nodiscard]] __device__ __forceinline__ int row(int half) const {
    return first + 8 * half + ptx::lane_id() / 4;
  }
  [[nodiscard]] __device__ __forceinline__ int token(int half) const {
    return p.token_of(min(row(half), chunk.end_row - 1));
  }
  [[nodiscard]] __device__ __forceinline__ int head(int half) const {
    return (kv_head - token(half)) * p.group + min(row(half), chunk.end_row - 1);
  }
  [[nodiscard]] __device__ __forceinline__ int position(int half) const {
    return chunk.position + token(half);
  }

  [[nodiscard]] __device__ __forceinline__ Queries<kSize> load() const {
    Queries<kSize> queries;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t at = chunk.token + token(half);
      queries.heads[half] = Head<kSize>::at(p.query(at, head(half)));
      queries.turns[half] = Head<kSize>::at(p.turns + at * kSize);
    }
    return queries;
  }

  [[nodiscard]] __device__ __forceinline__ float2 sinks() const {
    return {p.sink(head(0)), p.sink(head(1))};
  }

  __device__ __forceinline__ void close(const Running<kSize / 8>& running, float2 sinks) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= chunk.end_row) continue;
      const float sink = half == 0 ? sinks.x : sinks.y;
      running.close(half, sink, p.result(chunk.token + token(half), head(half)));
      if (p.log_totals == nullptr) continue;
      p.log_total(chunk.token + token(half), head(half)) =
          log_total_of(running.largest[half], running.total(half), sink);
    }
  }
};

}  // namespace mxfour::cuda
