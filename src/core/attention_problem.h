// Checked arguments of the attention, its work items, and the order of its sums.
//
// Keys fall by position into tiles, and on a GPU tiles into spans. Within a span the softmax is
// online, from an empty state and from left to right. Spans are folded in the same direction, and
// the sink and the division come last. A tile or a span without a visible key changes no bit, so it
// does not matter which of those a kernel visits.
//
// A hidden key has a weight of zero, and zero times NaN is NaN. So a kernel reads finite values
// alone: it first clears a page's unwritten end, and a value that is not finite is stored as zeros,
// with a NaN in its key for the rows that see it.
#pragma once

#include <climits>
#include <cmath>
#include <cstdint>

#include "format/bf16.h"
#include "mxfour/attention.h"

namespace mxfour {

constexpr int kSpanKeys = 1024;
constexpr int kMaxHeadSize = 128;
constexpr int kMaxPosition = 1 << 24;  // FP32 holds each one exactly

/// A row is one head of one token, and a KV head's rows go by token and then by head.
constexpr int kStepRows = 16;
constexpr int kGpuChunkRows = 192;
constexpr int kHostChunkRows = 48;

constexpr int kGroupShift = 21;

constexpr float kLog2E = 1.442695041F;  // scores are kept in units of log 2
constexpr float kNoScore = -1e30F;      // the largest score of an empty state

MXFOUR_INLINE float two_to(float exponent) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
#else
  return exp2f(exponent);
#endif
}

/// Brings the sums of two parts under the larger of their largest scores.
struct Merge {
  float largest;
  float first;
  float second;

  MXFOUR_INLINE Merge(float a, float b)
      : largest(fmaxf(a, b)), first(two_to(a - largest)), second(two_to(b - largest)) {}

  MXFOUR_INLINE float operator()(float a, float b) const {
#ifdef __CUDA_ARCH__
    return fmaf(b, second, a * first);
#else
    return b * second + a * first;
#endif
  }
};

/// What turns a row's sums into its result.
MXFOUR_INLINE float closing_factor(float largest, float total, float sink) {
  const Merge merge(largest, sink * kLog2E);
  return merge.first / merge(total, 1);
}

/// The binary logarithm of a row's sum of exponentials, with the sink's.
MXFOUR_INLINE float log_total_of(float largest, float total, float sink) {
  const Merge merge(largest, sink * kLog2E);
  return merge.largest + log2f(merge(total, 1));
}

/// A plan's words are this, its steps, its chunks, and then page numbers and counters.
struct alignas(16) AttentionHeader {
  int steps;
  int chunks;
  int unused[6];
};

/// One of a sequence's few new tokens, and either all of its keys or one span of them.
struct alignas(16) Step {
  int token = 0;
  int position = 0;  // of the last key that it sees
  int pages = 0;     // the word that has, or would have, page 0
  int first_key = 0;
  int last_key = 0;
  int parts = 0;       // of the token's keys. The next two are for more than one
  int partial = 0;     // the first part's
  int counters = 0;    // the word of the first KV head's count of finished parts
  int fresh = 0;       // how many keys up to `position` are new
  int last_token = 0;  // which has the last of them
  int stores = 0;      // whether it writes them to the pages
  int unused = 0;
};

/// Some rows of one sequence, for each KV head. They count from their first token's first row.
struct alignas(16) Chunk {
  int token;     // the first, in the batch
  int position;  // its
  int first_row;
  int end_row;
  int pages;
  int is_last;  // of its sequence
  int reach;    // in a block, the position up to which all its rows see. Only the host has these
  int unused;
};

struct AttentionProblem {
  AttentionSizes sizes;
  int heads;
  int kv_heads;
  int group;
  int inverse_group;  // rounded up, in units of 2^-kGroupShift
  int size;
  int window;   // never 0
  float scale;  // times log2(e)
  float eps;
  int32_t* words;
  const Bf16* qkv;
  const Bf16* turns;
  const Bf16* sinks;       // or null
  const Bf16* query_gain;  // or null
  const Bf16* key_gain;    // or null
  Bf16* cache;
  Bf16* own_pages;  // whose numbers are complemented
  float* partials;
  Bf16* out;
  float* log_totals;  // or null

  [[nodiscard]] MXFOUR_INLINE const AttentionHeader& header() const {
    return *reinterpret_cast<const AttentionHeader*>(words);
  }
  [[nodiscard]] MXFOUR_INLINE const Step* steps() const {
    return reinterpret_cast<const Step*>(&header() + 1);
  }
  [[nodiscard]] MXFOUR_INLINE const Chunk* chunks() const {
    return reinterpret_cast<const Chunk*>(steps() + sizes.steps);
  }

  /// row / group, for a chunk's rows.
  [[nodiscard]] MXFOUR_INLINE int token_of(int row) const {
    return row * inverse_group >> kGroupShift;
  }

  /// A chunk stores the tokens whose first row it has.
  [[nodiscard]] static MXFOUR_INLINE int first_stored(const Chunk& chunk) {
    return chunk.first_row > 0 ? 1 : 0;
  }
  [[nodiscard]] MXFOUR_INLINE int end_token(const Chunk& chunk) const {
    return token_of(chunk.end_row - 1) + 1;
  }

  /// A short window is one span wherever it lies.
  [[nodiscard]] MXFOUR_INLINE bool has_spans() const { return window > kSpanKeys; }

  [[nodiscard]] MXFOUR_INLINE int first_key(int position) const {
    return position < window ? 0 : position - window + 1;
  }

  [[nodiscard]] MXFOUR_INLINE const Bf16* query(int64_t token, int head) const {
    return qkv + (token * (heads + 2 * kv_heads) + head) * size;
  }

  /// A token's own key (0) or value (1).
  [[nodiscard]] MXFOUR_INLINE const Bf16* fresh(int64_t token, int kv_head, int which) const {
    return query(token, heads + which * kv_heads + kv_head);
  }

  /// A page's keys for one head. Its values follow.
  [[nodiscard]] MXFOUR_INLINE Bf16* page(int number, int kv_head) const {
    const int64_t index = number < 0 ? ~number : number;
    return (number < 0 ? own_pages : cache) + (index * kv_heads + kv_head) * 2 * kPageTokens * size;
  }

  [[nodiscard]] MXFOUR_INLINE float sink(int head) const {
    return sinks == nullptr ? -INFINITY : to_float(sinks[head]);
  }

  [[nodiscard]] MXFOUR_INLINE Bf16* result(int64_t token, int head) const {
    return out + (token * heads + head) * size;
  }

  [[nodiscard]] MXFOUR_INLINE float& log_total(int64_t token, int head) const {
    return log_totals[token * heads + head];
  }
};

/// The keys and values of many layers at once, with no queries. A token has a row of `qkv` for each
/// layer, and a layer has its own gain and its own pages.
struct ContextProblem : AttentionProblem {
  int layers;
  int pages;
  const int32_t* slots;  // each token's page times kPageTokens plus its place, or negative

  [[nodiscard]] MXFOUR_INLINE Bf16* page_of(int token, int layer, int kv_head) const {
    return page(layer * pages + slots[token] / kPageTokens, kv_head);
  }
};

/// The floats of one head's partial: its sums, its largest score, its total, and padding.
MXFOUR_INLINE constexpr int partial_floats(int size) { return size + 4; }

}  // namespace mxfour
