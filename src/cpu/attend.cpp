// The cached attention in FP32. A tile of keys is widened once for all the rows of a task.
#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "cpu/decoding.h"
#include "cpu/kernels.h"

namespace mxfour::cpu {
namespace {

constexpr int kTaskTokens = 16;

struct Partial {
  float largest = kNoScore;
  float total = 0;
  float sums[kMaxHeadSize] = {};

  void merge(const Partial& other) {
    const Merge both(largest, other.largest);
    largest = both.largest;
    total = both(total, other.total);
    for (int i = 0; i < kMaxHeadSize; ++i) sums[i] = both(sums[i], other.sums[i]);
  }
};

struct Row {
  float query[kMaxHeadSize] = {};
  Partial span;
  Partial all;
};

/// Consecutive tokens of one sequence, and the heads of one key.
struct Task {
  int sequence;
  int kv_head;
  int first_token;
  int tokens;
  int first_position;
  int fresh_from;  // the position from which keys are still in qkv
};

class Tile {
 public:
  Tile(const AttentionProblem& p, const Task& task, int first) : size_(p.size), first_(first) {
    const int end = std::min(first + kTileKeys, task.first_position + task.tokens);
    for (int key = std::max(first, p.first_key(task.first_position)); key < end; ++key) {
      const int token = task.first_token + key - task.first_position;
      const bool is_fresh = key >= task.fresh_from;
      const Bf16* k =
          is_fresh ? p.fresh(token, task.kv_head, 0) : p.cached(task.sequence, task.kv_head, key);
      const Bf16* v = is_fresh ? p.fresh(token, task.kv_head, 1) : k + p.size;
      for (int i = 0; i < p.size; ++i) keys_[i][key - first] = to_float(k[i]);
      for (int i = 0; i < p.size; ++i) values_[key - first][i] = to_float(v[i]);
    }
    for (int i = 0; i < kMaxHeadSize; ++i) key_rows_[i] = keys_[i];
    for (int i = 0; i < kTileKeys; ++i) value_rows_[i] = values_[i];
  }

  /// Over the keys from `low` through `high`.
  [[nodiscard]] Partial attend(const Kernels& kernels, const float* query, int low,
                               int high) const {
    const int begin = std::max(low - first_, 0);
    const int end = std::min(high - first_ + 1, kTileKeys);
    Partial part;
    if (begin >= end) return part;
    float scores[kTileKeys] = {};
    kernels.add_rows(key_rows_, query, size_, 0, kTileKeys, scores);
    for (int i = begin; i < end; ++i) part.largest = std::max(part.largest, scores[i]);
    for (int i = begin; i < end; ++i) part.total += scores[i] = two_to(scores[i] - part.largest);
    kernels.add_rows(value_rows_ + begin, scores + begin, end - begin, 0, size_, part.sums);
    return part;
  }

 private:
  int size_;
  int first_;
  float keys_[kMaxHeadSize][kTileKeys] = {};
  float values_[kTileKeys][kMaxHeadSize] = {};
  const float* key_rows_[kMaxHeadSize] = {};
  const float* value_rows_[kTileKeys] = {};
};

void run(const Kernels& kernels, const AttentionProblem& p, const Task& task) {
  std::vector<Row> rows(size_t{1} * task.tokens * p.group());
  const auto for_each_row = [&](const auto& visit) {
    for (int r = 0; r < task.tokens * p.group(); ++r) {
      visit(rows[r], task.first_token + r / p.group(), task.kv_head * p.group() + r % p.group(),
            task.first_position + r / p.group());
    }
  };
  for_each_row([&](Row& row, int token, int head, int position) {
    for (int i = 0; i < p.size; ++i)
      row.query[i] = round_bf16(p.rotated(p.query(token, head), position, i)) * p.scale();
  });
  const int last = (task.first_position + task.tokens - 1) / kTileKeys;
  for (int index = p.first_key(task.first_position) / kTileKeys; index <= last; ++index) {
    const Tile tile(p, task, index * kTileKeys);
    for_each_row([&](Row& row, int /*token*/, int /*head*/, int position) {
      row.span.merge(tile.attend(kernels, row.query, p.first_key(position), position));
      if (index < last && (index + 1) % kSpanTiles != 0) return;
      row.all.merge(row.span);
      row.span = {};
    });
  }
  for_each_row([&](const Row& row, int token, int head, int /*position*/) {
    const float factor = closing_factor(row.all.largest, row.all.total, p.sinks[head]);
    for (int i = 0; i < p.size; ++i) assign(p.result(token, head)[i], row.all.sums[i] * factor);
  });
}

void rotate_key(const AttentionProblem& p, int token, int kv_head, int position, Bf16* to) {
  Bf16 key[kMaxHeadSize];
  for (int i = 0; i < p.size; ++i)
    assign(key[i], p.rotated(p.fresh(token, kv_head, 0), position, i));
  std::copy_n(key, p.size, to);
}

void step(const Kernels& kernels, const AttentionProblem& p, int sequence, int kv_head) {
  const int position = p.positions[sequence];
  if (position < 0 || position >= p.limit) {
    std::fill_n(p.result(sequence, kv_head * p.group()), p.group() * p.size,
                to_bf16(position < 0 ? 0 : quiet_nan()));
    return;
  }
  Bf16* slot = p.cached(sequence, kv_head, position);
  rotate_key(p, sequence, kv_head, position, slot);
  std::copy_n(p.fresh(sequence, kv_head, 1), p.size, slot + p.size);
  run(kernels, p, {sequence, kv_head, sequence, 1, position, position + 1});
}

}  // namespace

void attend(const AttentionProblem& p, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  const auto for_each_head = [&](int count, const auto& visit) {
    parallel_for(context.threads, int64_t{count} * p.kv_heads, [&](int64_t index) {
      visit(static_cast<int>(index / p.kv_heads), static_cast<int>(index % p.kv_heads));
    });
  };
  if (p.positions != nullptr)
    return for_each_head(p.tokens, [&](int token, int head) { step(kernels, p, token, head); });

  for_each_head(p.tokens, [&](int token, int head) {
    rotate_key(p, token, head, p.start + token, p.fresh(token, head, 0));
  });
  for_each_head(ceil_div(p.tokens, kTaskTokens), [&](int task, int head) {
    const int first = task * kTaskTokens;
    run(kernels, p,
        {0, head, first, std::min(kTaskTokens, p.tokens - first), p.start + first, p.start});
  });
  for_each_head(std::min(p.tokens, p.slots), [&](int back, int head) {
    const int token = p.tokens - 1 - back;
    Bf16* slot = p.cached(0, head, p.start + token);
    std::copy_n(p.fresh(token, head, 1), p.size,
                std::copy_n(p.fresh(token, head, 0), p.size, slot));
  });
}

}  // namespace mxfour::cpu
