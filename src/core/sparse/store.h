// What comes before DeepSeek-V4's attention proper: norms, rotations, pooling and quantisation.
//
// A compressor's softmax is online, a token at a time, and at ratio 128 from an empty state in each
// page. So the state at a page's end follows from that page alone. A batch with chunks first works
// out those ends, and then every page can go on from the ones before it at the same time.
#pragma once

#include "core/row_problems.h"
#include "core/sparse/problem.h"
#include "format/arithmetic.h"
#include "format/qdq.h"

namespace mxfour::sparse {

/// One channel's sum under a softmax, in units of log 2.
struct Pool {
  float largest = kNoScore;
  float total = 0;
  float sum = 0;

  MXFOUR_INLINE void add(const Pool& next) {
    const Merge merge(largest, next.largest);
    *this = {merge.largest, merge(total, next.total), merge(sum, next.sum)};
  }
};

/// A piece's tokens in one channel of the compressor (side 0) or of the indexer's.
class Channel {
 public:
  MXFOUR_INLINE Channel(const Problem& p, Piece piece, int side, int channel)
      : p_(p), piece_(piece), row_(p.row(piece.row)), side_(side), channel_(channel) {}

  /// The first of the two passes.
  MXFOUR_INLINE void end_page() const {
    if (end() % kPageTokens == 0)
      save(kEnded, page(), fold(false, [](int, const Pool&) {}).current);
  }

  /// Calls emit(entry's place in its page, value) for each entry that ends.
  template <class Emit>
  MXFOUR_INLINE void pool(const Emit& emit) const {
    const auto close = [&](int i, const Pool& pool) {
      const float value = pool.sum / pool.total;
      emit(p_.is_fine() ? (row_.position + i) % kPageTokens / kFineRatio : 0, value);
      if (p_.pooled == nullptr || side_ != 0) return;
      float* kept = p_.pooled + p_.slot_of(piece_.row + i) * 2 * p_.shape.size + channel_;
      kept[0] = value;
      kept[p_.shape.size] = pool.largest + log2f(pool.total);
    };
    const Pools pools = fold(true, close);
    if (end() % kPageTokens != 0) return save(page(), pools);
    if (!p_.sizes.has_chunks) save(kEnded, page(), pools.current);
    if (p_.is_fine() || end() % kCoarseRatio != 0) return;
    Pool whole;
    for (int back = kCoarseRatio - kPageTokens; back > 0; back -= kPageTokens)
      whole.add(load(kEnded, page(back)));
    whole.add(pools.current);
    close(piece_.count - 1, whole);
  }

 private:
  /// A page's states. The first is apart, so that it can be read while the others are written.
  enum State { kEnded, kCurrent, kNext };

  /// At ratio 4 a token's first half belongs to the next entry.
  struct Pools {
    Pool current;
    Pool next;
  };

  /// As the token before the piece left them.
  [[nodiscard]] MXFOUR_INLINE Pools resume(bool follows) const {
    Pools pools;
    if (row_.position % kPageTokens != 0) {
      const int from = piece_.trail.resumes < 0 ? page() : piece_.trail.resumes;
      pools.current = load(kCurrent, from);
      if (p_.is_fine()) pools.next = load(kNext, from);
    } else if (follows && p_.is_fine() && row_.position > 0) {
      pools.current = load(kEnded, page(1));
    }
    return pools;
  }

  template <class Close>
  // NOLINTNEXTLINE(readability-function-cognitive-complexity): two unrolled loops in a third
  [[nodiscard]] MXFOUR_INLINE Pools fold(bool follows, const Close& close) const {
    Pools pools = resume(follows);
    constexpr int kAhead = 4;  // tokens that are read together
    for (int first = 0; first < piece_.count; first += kAhead) {
      Pool terms[kAhead][2];
      MXFOUR_UNROLL(kAhead)
      for (int i = 0; i < kAhead; ++i) {
        const int own = first + i < piece_.count ? first + i : first;
        terms[i][0] = term(own, 0);
        if (p_.is_fine()) terms[i][1] = term(own, 1);
      }
      MXFOUR_UNROLL(kAhead)
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= piece_.count) break;
        pools.current.add(p_.is_fine() ? terms[i][1] : terms[i][0]);
        if (p_.is_fine()) pools.next.add(terms[i][0]);
        const int next = row_.position + first + i + 1;
        if (p_.is_fine() && next % kFineRatio == 0) {
          close(first + i, pools.current);
          pools = {pools.next, {}};
        }
        if (follows && piece_.trail.first >= 0 && next < row_.end)
          save(piece_.trail.first + first + i, pools);
      }
    }
    return pools;
  }

  [[nodiscard]] MXFOUR_INLINE Pool term(int i, int half) const {
    const int size = side_ == 0 ? p_.shape.size : kIndexSize;
    const int width = p_.halves() * size;
    const int column = half * size + channel_;
    const float* values = p_.projected[piece_.row + i] + int64_t{side_} * 4 * p_.shape.size;
    const float bias =
        p_.sides[side_].bias[((row_.position + i) & (p_.ratio - 1)) * width + column];
    return {(values[width + column] + bias) * kLog2E, 1, values[column]};
  }

  [[nodiscard]] MXFOUR_INLINE int end() const { return row_.position + piece_.count; }

  /// Of the token so far `back` from the piece's first.
  [[nodiscard]] MXFOUR_INLINE int page(int back = 0) const {
    return p_.page_at(row_, row_.position - back);
  }

  [[nodiscard]] MXFOUR_INLINE float* at(State state, int page) const {
    return reinterpret_cast<float*>(p_.in_page(page, kPageTokens)) +
           (int64_t{state} * p_.channels() + int64_t{side_} * p_.shape.size + channel_) * 3;
  }

  [[nodiscard]] MXFOUR_INLINE Pool load(State state, int page) const {
    const float* own = at(state, page);
    return {own[0], own[1], own[2]};
  }

  MXFOUR_INLINE void save(int page, const Pools& pools) const {
    save(kCurrent, page, pools.current);
    if (p_.is_fine()) save(kNext, page, pools.next);
  }

  MXFOUR_INLINE void save(State state, int page, const Pool& pool) const {
    float* own = at(state, page);
    own[0] = pool.largest;
    own[1] = pool.total;
    own[2] = pool.sum;
  }

  const Problem& p_;
  Piece piece_;
  Row row_;
  int side_;
  int channel_;
};

/// Through qdq().
template <int kBlock, class Values>
MXFOUR_INLINE Values quantised(Values values) {
  const auto round = [](Pair value, int, Pair largest) {
    const QdqScale scale(to_bits(largest.low) >> 16);
    return Pair{scale(value.low), scale(value.high)};
  };
  values.update(round, values.template largest<kBlock>());
  return values;
}

/// The rest, a head at a time, for a team of lanes.
template <int kSize, class Team>
class Heads {
 public:
  MXFOUR_INLINE Heads(const Problem& p, Team team) : p_(p), team_(team) {}

  /// A token has its key, its queries, and perhaps the indexer's.
  static MXFOUR_INLINE int of_a_token(const Problem& p) {
    return 1 + p.shape.heads + (p.index_queries == nullptr ? 0 : p.shape.index_heads);
  }

  MXFOUR_INLINE void prepare(int token, int which) const {
    const Row row = p_.row(token);
    if (row.position < 0) return;
    if (which == 0) {
      prepare_key(p_.keys[token], p_.key_gain, row.position, p_.window_key(row, row.position));
    } else if (which <= p_.shape.heads) {
      prepare_query(token, which - 1, row.position);
    } else if (p_.chooses(row.position)) {
      prepare_index_query(p_.index_query(token, which - 1 - p_.shape.heads), row.position);
    }
  }

  MXFOUR_INLINE void prepare_key(const Bf16* values, const float* gain, int position,
                                 uint8_t* to) const {
    Head key = normed(Head::at(team_, values), gain, position);
    if (p_.shape.is_v41) key = quantised<qdq_block(Recipe::kDeepSeekV41)>(key);
    store_key(key, to);
  }

  /// From what Channel::pool() emitted for this `place` of the piece's page, if anything.
  MXFOUR_INLINE void store_entry(Piece piece, int side, int place, const float* pooled) const {
    const Row row = p_.row(piece.row);
    const int index = p_.entries(row.position - row.position % kPageTokens) + place;
    if (index < p_.entries(row.position - 1) || index >= p_.entries(row.position + piece.count - 1))
      return;
    const float* gain = p_.sides[side].gain;
    const auto rounded = [&](int pair) { return Pair::at(pooled, pair).rounded(); };
    if (side == 0) {
      store_key(normed(Head(team_, rounded), gain, index * p_.ratio), p_.entry(row, index));
    } else {
      store_index_key(normed(IndexHead(team_, rounded), gain, index * p_.ratio),
                      p_.index_key(row, index));
    }
  }

 private:
  using Head = Spread<kSize / 2, Team>;
  using IndexHead = Spread<kIndexSize / 2, Team>;

  template <class Any>
  MXFOUR_INLINE void turn(Any& head, int position) const {
    head.template update_last<kTurnedPairs>(
        [&](Pair value, int pair) { return value.turned(p_.turn(position, pair)).rounded(); });
  }

  template <class Any>
  [[nodiscard]] MXFOUR_INLINE Any normed(Any head, const float* gain, int position) const {
    const Any gains = Any::at(team_, gain);
    const float factor = inverse_rms(head.mean_product(head), 1, p_.eps);
    head.update([&](Pair value, int, Pair own) { return (own * (value * factor)).rounded(); },
                gains);
    turn(head, position);
    return head;
  }

  /// The reference rounds after each step of this norm.
  MXFOUR_INLINE void prepare_query(int64_t token, int head, int position) const {
    Bf16* values = p_.queries + p_.head_at(token, head);
    Head query = Head::at(team_, values);
    const float mean = round_bf16(query.mean([](Pair value) { return (value * value).rounded(); }));
    const float factor = p_.shape.is_v41 ? 1 : round_bf16(1 / sqrtf(round_bf16(mean + p_.eps)));
    query.update([&](Pair value, int) { return (value * factor).rounded(); });
    turn(query, position);
    query.store(values);
    if (p_.factors != nullptr && team_.lane == 0)
      p_.factors[token * p_.shape.heads + head] = factor;
  }

  MXFOUR_INLINE void store_key(const Head& key, uint8_t* to) const {
    if (!p_.shape.quantised) return key.store(reinterpret_cast<Bf16*>(to));
    constexpr int kPlain = kSize - 2 * kTurnedPairs;
    const auto put = [&](Pair value, int pair, Pair largest) {
      if (2 * pair >= kPlain)
        return value.store(reinterpret_cast<Bf16*>(to + kPlain), pair - kPlain / 2);
      const QdqScale scale(to_bits(largest.low) >> 16);
      to[int64_t{2} * pair] = scale.code(value.low);
      to[2 * pair + 1] = scale.code(value.high);
      if (2 * pair % kKeyBlock == 0)
        to[kPlain + 4 * kTurnedPairs + 2 * pair / kKeyBlock] = scale.byte();
    };
    key.for_each(put, key.template largest<kKeyBlock>());
  }

  /// Calls put(pair, its codes, its scale's byte) after the Hadamard transform. The scale is the
  /// least at which nothing saturates.
  template <class Put>
  static MXFOUR_INLINE void to_mxfp4(IndexHead head, const Put& put) {
    head.update([](Pair value, int) {
      return Pair{value.low + value.high, value.low - value.high};
    });
    head.template butterfly<kIndexSize / 2>(
        [](Pair own, Pair other, bool is_second) { return is_second ? other - own : own + other; });
    head.update([](Pair value, int) { return (value * 0.08838834764831845F).rounded(); });
    const auto encode = [&](Pair value, int pair, Pair largest) {
      const uint32_t bits = to_bits(largest.low);
      if (bits >= 0x7F800000) return put(pair, 0, e8m0::kNan);
      // 6 is 1.5 * 2^2: this carries into the exponent just when the mantissa exceeds 1.5.
      const int ceiling = static_cast<int>((bits + 0x3FFFFF) >> 23) - 2;
      const int byte = ceiling > 1 ? ceiling : 1;
      const Pair scaled = value * power_of_two(e8m0::kBias - byte);
      put(pair, e2m1::encode(scaled.low) | e2m1::encode(scaled.high) << 4, byte);
    };
    head.for_each(encode, head.template largest<kIndexBlock>());
  }

  MXFOUR_INLINE void prepare_index_query(Bf16* values, int position) const {
    IndexHead query = IndexHead::at(team_, values);
    turn(query, position);
    if (!p_.shape.quantised) return query.store(values);
    to_mxfp4(query, [&](int pair, uint32_t codes, int byte) {
      (Pair{e2m1::decode(codes), e2m1::decode(codes >> 4)} * e8m0::decode(byte))
          .store(values, pair);
    });
  }

  MXFOUR_INLINE void store_index_key(const IndexHead& key, Problem::IndexKey to) const {
    if (!p_.shape.quantised) return key.store(reinterpret_cast<Bf16*>(to.values));
    to_mxfp4(key, [&](int pair, uint32_t codes, int byte) {
      to.values[pair] = codes;
      if (2 * pair % kIndexBlock == 0) to.scales[2 * pair / kIndexBlock] = byte;
    });
  }

  const Problem& p_;
  Team team_;
};

/// The window's keys of many layers at once, as ContextProblem. A task is one key.
struct Remember {
  Problem p;  // with the first layer's gain and pages
  int layers;
  int pages;
  const int32_t* positions;
  const int32_t* slots;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return int64_t{p.sizes.tokens} * layers; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const int64_t layer = task % layers;
    const int slot = slots[task / layers];
    if (slot < 0) return;
    const auto prepare = [&](const auto& heads) {
      heads.prepare_key(p.keys[task], p.key_gain + layer * p.shape.size, positions[task / layers],
                        p.in_page(layer * pages + slot / kPageTokens, slot % kPageTokens));
    };
    if (p.shape.size == kMaxSize) return prepare(Heads<kMaxSize, Team>(p, team));
    prepare(Heads<128, Team>(p, team));
  }
};

/// Calls visit<size>().
template <class Visit>
void with_size(const Problem& p, const Visit& visit) {
  if (p.shape.size == kMaxSize) return visit.template operator()<kMaxSize>();
  visit.template operator()<128>();
}

}  // namespace mxfour::sparse
