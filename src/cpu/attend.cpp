// The attention: all keys and values are stored, and then a task takes one chunk for one KV head.
#include <algorithm>

#include "core/parallel.h"
#include "cpu/heads.h"
#include "cpu/kernels.h"
#include "cpu/model_ops.h"

namespace mxfour::cpu {
namespace {

void store(const AttentionProblem& p, int token, int64_t row, int kv_head, const Bf16* gain,
           Bf16* keys, int64_t place) {
  const int64_t size = p.size;
  Bf16* values = keys + kPageTokens * size;
  float key[kMaxHeadSize] = {};
  turn(p, token, p.fresh(row, kv_head, 0), gain, key);
  for (int64_t d = 0; d < size; ++d) {
    const Bf16 value = p.fresh(row, kv_head, 1)[d];
    const bool is_finite = std::isfinite(to_float(value));
    keys[d * kPageTokens + place] = to_bf16(is_finite ? key[d] : quiet_nan());
    values[place * size + d] = is_finite ? value : Bf16{};
  }
}

void store(const AttentionProblem& p, const Chunk& chunk, int kv_head) {
  const int64_t size = p.size;
  for (int i = AttentionProblem::first_stored(chunk); i < p.end_token(chunk); ++i) {
    const int position = chunk.position + i;
    store(p, chunk.token + i, chunk.token + i, kv_head, p.key_gain,
          p.page(p.words[chunk.pages + position / kPageTokens], kv_head), position % kPageTokens);
  }
  if (chunk.is_last == 0) return;
  const int last = chunk.position + p.end_token(chunk) - 1;
  Bf16* values = p.page(p.words[chunk.pages + last / kPageTokens], kv_head) + kPageTokens * size;
  std::fill(values + (last % kPageTokens + 1) * size, values + kPageTokens * size, Bf16{});
}

void attend(const AttentionProblem& p, const Kernels& kernels, const Chunk& chunk, int kv_head) {
  auto& rows = *static_cast<AttendingRows*>(thread_scratch(sizeof(AttendingRows)));
  const auto token_of = [&](int row) { return (chunk.first_row + row) / p.group; };
  const auto head_of = [&](int row) {
    return kv_head * p.group + (chunk.first_row + row) % p.group;
  };
  rows.count = chunk.end_row - chunk.first_row;
  rows.size = p.size;
  rows.window = p.window;
  rows.scale = p.scale;
  for (int row = 0; row < rows.count; ++row) {
    const int token = chunk.token + token_of(row);
    turn(p, token, p.query(token, head_of(row)), p.query_gain, rows.queries[row]);
    rows.positions[row] = std::max(chunk.position + token_of(row), chunk.reach);
    rows.largest[row] = kNoScore;
    std::fill_n(rows.totals[row], kPageTokens, 0);
    std::fill_n(rows.sums[row], p.size, 0);
  }

  const int first = p.first_key(rows.positions[0]) / kPageTokens;
  const int end =
      std::max(chunk.position + token_of(rows.count - 1), chunk.reach) / kPageTokens + 1;
  for (int page = first / kTilePages * kTilePages; page < end; page += kTilePages) {
    KeyTile tile{
        page * kPageTokens, std::max(first - page, 0), std::min(end - page, kTilePages), {}};
    for (int i = tile.first_page; i < tile.end_page; ++i)
      tile.pages[i] = p.page(p.words[chunk.pages + page + i], kv_head);
    kernels.attend(tile, rows);
  }

  for (int row = 0; row < rows.count; ++row) {
    const float total = std::accumulate(rows.totals[row], rows.totals[row] + kPageTokens, 0.0F);
    const float sink = p.sink(head_of(row));
    const float factor = closing_factor(rows.largest[row], total, sink);
    const int token = chunk.token + token_of(row);
    if (p.log_totals != nullptr)
      p.log_total(token, head_of(row)) = log_total_of(rows.largest[row], total, sink);
    Bf16* out = p.result(token, head_of(row));
    for (int i = 0; i < p.size; ++i) out[i] = to_bf16(rows.sums[row][i] * factor);
  }
}

}  // namespace

void attend(const AttentionProblem& p, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  const int64_t tasks = int64_t{p.sizes.chunks} * p.kv_heads;
  parallel_for(context.threads, tasks, [&](int64_t task) {
    store(p, p.chunks()[task % p.sizes.chunks], static_cast<int>(task / p.sizes.chunks));
  });
  parallel_for(context.threads, tasks, [&](int64_t task) {
    attend(p, kernels, p.chunks()[task / p.kv_heads], static_cast<int>(task % p.kv_heads));
  });
}

void store_context(const ContextProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, int64_t{p.layers} * p.kv_heads, [&](int64_t task) {
    const auto layer = static_cast<int>(task / p.kv_heads);
    const auto kv_head = static_cast<int>(task % p.kv_heads);
    for (int token = 0; token < p.sizes.tokens; ++token) {
      if (p.slots[token] < 0) continue;
      store(p, token, int64_t{token} * p.layers + layer, kv_head,
            p.key_gain + int64_t{layer} * p.size, p.page_of(token, layer, kv_head),
            p.slots[token] % kPageTokens);
    }
  });
}

}  // namespace mxfour::cpu
