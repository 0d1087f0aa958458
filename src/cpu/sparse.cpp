// DeepSeek-V4's attention. A task decodes the keys that one token sees, for some of its heads.
#include <algorithm>

#include "core/parallel.h"
#include "core/sparse/store.h"
#include "cpu/alone.h"
#include "cpu/kernels.h"
#include "cpu/model_ops.h"

namespace mxfour::cpu {
namespace {

using sparse::Problem;

constexpr int kTaskHeads = 16;
constexpr int kBlockKeys = 16;  // which stay in L1 while the heads pass

template <int kSize>
void store(const Problem& p, const Threads& threads) {
  const sparse::Heads<kSize, Alone> heads(p, {});
  const auto for_each_side = [&](const auto& visit) {
    parallel_for(threads, p.ratio == 0 ? 0 : p.sizes.pieces * p.halves(), [&](int64_t task) {
      const sparse::Piece piece = p.piece(static_cast<int>(task / p.halves()));
      const auto side = static_cast<int>(task % p.halves());
      if (piece.count > 0) visit(piece, side, side == 0 ? kSize : kIndexSize);
    });
  };
  for_each_side([&](sparse::Piece piece, int side, int size) {
    for (int i = 0; p.sizes.has_chunks && i < size; ++i)
      sparse::Channel(p, piece, side, i).end_page();
  });
  for_each_side([&](sparse::Piece piece, int side, int size) {
    alignas(16) float pooled[sparse::kPageEntries][kSize];
    for (int i = 0; i < size; ++i)
      sparse::Channel(p, piece, side, i).pool([&](int at, float value) { pooled[at][i] = value; });
    for (int at = 0; at < sparse::kPageEntries; ++at)
      heads.store_entry(piece, side, at, pooled[at]);
  });
  parallel_for(threads, p.sizes.tokens, [&](int64_t token) {
    for (int i = 0; i < heads.of_a_token(p); ++i) heads.prepare(static_cast<int>(token), i);
  });
}

void widen(const Bf16* from, int64_t count, float* to) {
  std::transform(from, from + count, to, [](Bf16 value) { return to_float(value); });
}

void choose(const Problem& p, const Kernels& kernels, int token, Bf16* scores) {
  const sparse::Row row = p.row(token);
  if (row.position < 0 || !p.chooses(row.position)) return;
  const int count = p.entries(row.position);
  alignas(64) float queries[sparse::kMaxIndexHeads][kIndexSize];
  float weights[sparse::kMaxIndexHeads] = {};
  for (int head = 0; head < p.shape.index_heads; ++head) {
    widen(p.index_query(token, head), kIndexSize, queries[head]);
    weights[head] = p.index_weight(token, head);
  }
  auto* ranks = static_cast<uint64_t*>(thread_scratch(int64_t{8} * count));
  for (int entry = 0; entry < count; ++entry) {
    const auto [values, scales] = p.index_key(row, entry);
    alignas(64) float key[kIndexSize];
    if (!p.shape.quantised) widen(reinterpret_cast<const Bf16*>(values), kIndexSize, key);
    for (int i = 0; p.shape.quantised && i < kIndexSize; ++i)
      key[i] = e2m1::decode(values[i / 2] >> i % 2 * 4) * e8m0::decode(scales[i / 32]);
    float sum = 0;
    for (int head = 0; head < p.shape.index_heads; ++head) {
      const float dot = round_bf16(kernels.dot(queries[head], key, kIndexSize));
      sum += round_bf16((dot < 0 ? 0 : dot) * weights[head]);
    }
    scores[entry] = to_bf16(sum);
    ranks[entry] = ranking(to_float(scores[entry]), entry);
  }
  std::nth_element(ranks, ranks + p.shape.top_k, ranks + count, std::greater());
  int32_t* chosen = p.chosen + int64_t{token} * p.shape.top_k;
  std::transform(ranks, ranks + p.shape.top_k, chosen, ranked_index);
  std::sort(chosen, chosen + p.shape.top_k);
}

/// Some heads of one token, and their online softmax.
class Attending {
 public:
  Attending(const Problem& p, int token, int first_head)
      : p_(&p),
        token_(token),
        first_head_(first_head),
        heads_(std::min(kTaskHeads, p.shape.heads - first_head)) {
    for (int i = 0; i < heads_; ++i)
      widen(p.queries + p.head_at(token, first_head + i), p.shape.size, queries_[i]);
    std::ranges::fill(largest_, kNoScore);
  }

  void add(const Kernels& kernels, const float* const* keys, int count) {
    const int size = p_->shape.size;
    for (int head = 0; head < heads_; ++head) {
      float weights[kBlockKeys] = {};
      float largest = largest_[head];
      for (int i = 0; i < count; ++i) {
        weights[i] = kernels.dot(queries_[head], keys[i], size) * p_->scale;
        largest = fmaxf(largest, weights[i]);
      }
      if (largest != largest_[head]) {
        const float factor = two_to(largest_[head] - largest);
        for (int i = 0; i < size; ++i) sums_[head][i] *= factor;
        totals_[head] *= factor;
        largest_[head] = largest;
      }
      for (int i = 0; i < count; ++i) {
        const float weight = two_to(weights[i] - largest);
        totals_[head] += weight;
        weights[i] = round_bf16(weight);
      }
      kernels.add_rows(keys, weights, count, 0, size, sums_[head]);
    }
  }

  void close(int position) const {
    const Problem& p = *p_;
    Pair turns[kTurnedPairs];
    for (int pair = 0; pair < kTurnedPairs; ++pair)
      turns[pair] = p.turn(position, pair) * Pair{1, -1};
    for (int i = 0; i < heads_; ++i) {
      const int head = first_head_ + i;
      const float factor = closing_factor(largest_[i], totals_[i], p.sinks[head]);
      for (int pair = 0; pair < p.shape.size / 2; ++pair) {
        const Pair value = (Pair::at(sums_[i], pair) * factor).rounded();
        const int turned = pair - p.plain() / 2;
        (turned < 0 ? value : value.turned(turns[turned]))
            .store(p.out + p.head_at(token_, head), pair);
      }
      if (p.log_totals != nullptr) {
        p.log_totals[int64_t{token_} * p.shape.heads + head] =
            log_total_of(largest_[i], totals_[i], p.sinks[head]);
      }
    }
  }

 private:
  alignas(64) float queries_[kTaskHeads][sparse::kMaxSize] = {};
  alignas(64) float sums_[kTaskHeads][sparse::kMaxSize] = {};
  float totals_[kTaskHeads] = {};
  float largest_[kTaskHeads] = {};
  const Problem* p_;
  int token_;
  int first_head_;
  int heads_;
};

void attend(const Problem& p, const Kernels& kernels, int token, int first_head) {
  const sparse::Row row = p.row(token);
  if (row.position < 0) return;
  Attending state(p, token, first_head);
  alignas(64) float tile[kBlockKeys][sparse::kMaxSize];
  std::array<const float*, kBlockKeys> keys{};
  for (int first = 0; first < p.seen(row); first += kBlockKeys) {
    const int count = std::min(kBlockKeys, p.seen(row) - first);
    for (int i = 0; i < count; ++i) {
      const uint8_t* key = p.seen_key(token, row, first + i);
      for (int pair = 0; pair < p.shape.size / 2; ++pair)
        p.key_pair(key, pair).store(tile[i], pair);
      keys[i] = tile[i];
    }
    state.add(kernels, keys.data(), count);
  }
  state.close(row.position);
}

}  // namespace

void sparse_store(const Problem& p, Device /*device*/, const Context& context) {
  with_size(p, [&]<int kSize>() { store<kSize>(p, context.threads); });
}

void sparse_choose(const sparse::Choice& choice, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  parallel_for(context.threads, choice.count, [&](int64_t i) {
    choose(choice.p, kernels, choice.first + static_cast<int>(i),
           choice.scores + i * choice.p.sizes.scored);
  });
}

void sparse_attend(const Problem& p, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  const int parts = ceil_div(p.shape.heads, kTaskHeads);
  parallel_for(context.threads, int64_t{p.sizes.tokens} * parts, [&](int64_t task) {
    attend(p, kernels, static_cast<int>(task / parts), static_cast<int>(task % parts) * kTaskHeads);
  });
}

}  // namespace mxfour::cpu
