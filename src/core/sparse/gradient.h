// The steps between the products of the backward pass of DeepSeek-V4's attention.
//
// A slab is some neighbouring tokens of one text. All their heads meet every key that any of them
// could see, in dense products, with a weight of zero where they do not. So a key's gradient is a
// sum in a fixed order, with no scattering.
#pragma once

#include "core/row_problems.h"
#include "core/sparse/problem.h"

namespace mxfour::sparse {

struct Slab {
  int first;     // of its tokens, in the batch
  int tokens;    //
  int position;  // the first one's
  int windows;   // the keys of all their windows, which come before the entries
  int keys;
  int columns;  // the keys, rounded up

  Bf16* decoded;      // [columns][D]
  Bf16* stacked;      // [2][rows][D]: the queries, and the results' gradients before their turn
  float* dots;        // [rows], of a result and its gradient
  float* products;    // [2][rows][columns], of those two with the keys
  Bf16* weights;      // likewise: the scores' gradients, and the softmax
  float* transposed;  // [D][columns]: the slab's share of the keys' gradients
};

struct Gradients {
  Problem p;
  Bf16* queries;
  Rows<Bf16> keys;
  Rows<Bf16> projected;
  float* sums;  // [tokens + slots][D], for the keys as they are stored

  [[nodiscard]] MXFOUR_INLINE float* of_entry(int last_token) const {
    return sums + (p.sizes.tokens + p.slot_of(last_token)) * p.shape.size;
  }

  [[nodiscard]] MXFOUR_INLINE Pair turned_back(Pair value, int position, int pair) const {
    return value.turned(p.turn(position, pair) * Pair{1, -1});
  }
};

struct SlabStep : Gradients {
  Slab slab;

  [[nodiscard]] MXFOUR_INLINE int rows() const { return slab.tokens * p.shape.heads; }

  [[nodiscard]] MXFOUR_INLINE int position_of(int key) const {
    return slab.position + slab.tokens - slab.windows + key;
  }
};

/// Fills `decoded`, `stacked` and `dots`.
struct Gather : SlabStep {
  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return slab.columns + rows(); }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const int64_t size = p.shape.size;
    if (task < slab.columns) return decode(team, static_cast<int>(task));
    const int64_t row = task - slab.columns;
    const int64_t at = p.head_at(slab.first, 0) + row * size;
    const int position = slab.position + static_cast<int>(row / p.shape.heads);
    Pair dot;
    for (int pair = team.lane; pair < size / 2; pair += Team::kLanes) {
      const Pair query = Pair::at(p.queries + at, pair);
      const Pair grad = Pair::at(queries + at, pair);
      dot = dot + grad * Pair::at(p.out + at, pair);
      const int turned = pair - p.plain() / 2;
      query.store(slab.stacked + row * size, pair);
      (turned < 0 ? grad : grad.turned(p.turn(position, turned)))
          .store(slab.stacked + (rows() + row) * size, pair);
    }
    const float total = team.sum(dot.low + dot.high);
    if (team.lane == 0) slab.dots[row] = total;
  }

 private:
  template <class Team>
  MXFOUR_INLINE void decode(Team team, int index) const {
    const Row row = p.row(slab.first);
    const uint8_t* key = index < slab.windows ? p.window_key(row, position_of(index))
                         : index < slab.keys  ? p.entry(row, index - slab.windows)
                                              : nullptr;
    for (int pair = team.lane; pair < p.shape.size / 2; pair += Team::kLanes) {
      (key == nullptr ? Pair{} : p.key_pair(key, pair))
          .store(slab.decoded + int64_t{index} * p.shape.size, pair);
    }
  }
};

/// From `products` to `weights`. A task is one token's heads and kColumns keys.
struct Weigh : SlabStep {
  static constexpr int kColumns = 64;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const {
    return int64_t{slab.tokens} * (slab.columns / kColumns);
  }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    constexpr int kHeads = 4;  // that are read together
    const auto token = static_cast<int>(task / (slab.columns / kColumns));
    const auto first = static_cast<int>(task % (slab.columns / kColumns)) * kColumns / 2;
    const int64_t second = int64_t{rows()} * slab.columns;
    const float* log_totals = p.log_totals + int64_t{slab.first} * p.shape.heads;
    for (int pair = first + team.lane; pair < first + kColumns / 2; pair += Team::kLanes) {
      const bool sees_low = sees(token, 2 * pair);
      const bool sees_high = sees(token, 2 * pair + 1);
      for (int64_t row = int64_t{token} * p.shape.heads; row < (token + 1L) * p.shape.heads;
           row += kHeads) {
        Pair exponents[kHeads];
        Pair slopes[kHeads];
        MXFOUR_UNROLL(kHeads)
        for (int i = 0; i < kHeads; ++i) {
          const float* own = slab.products + (row + i) * slab.columns;
          exponents[i] = Pair::at(own, pair) * p.scale - Pair{1, 1} * log_totals[row + i];
          slopes[i] = Pair::at(own + second, pair) - Pair{1, 1} * slab.dots[row + i];
        }
        MXFOUR_UNROLL(kHeads)
        for (int i = 0; i < kHeads; ++i) {
          const Pair shares{sees_low ? two_to(exponents[i].low) : 0,
                            sees_high ? two_to(exponents[i].high) : 0};
          Bf16* own = slab.weights + (row + i) * slab.columns;
          (shares * slopes[i] * (p.scale / kLog2E)).store(own, pair);
          shares.store(own + second, pair);
        }
      }
    }
  }

 private:
  [[nodiscard]] MXFOUR_INLINE bool sees(int token, int key) const {
    const int position = slab.position + token;
    if (key < slab.windows)
      return position_of(key) <= position && position_of(key) > position - p.shape.window;
    const int entry = key - slab.windows;
    if (!p.chooses(position)) return entry < p.entries(position);
    const int32_t* chosen = p.chosen + int64_t{slab.first + token} * p.shape.top_k;
    for (int left = p.shape.top_k; left > 1; left -= left / 2)
      chosen += chosen[left / 2] <= entry ? left / 2 : 0;
    return *chosen == entry;
  }
};

/// Adds `transposed` to the sums.
struct Collect : SlabStep {
  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return slab.keys; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const auto key = static_cast<int>(task);
    const int text = slab.first - slab.position;
    float* own = key < slab.windows ? sums + int64_t{text + position_of(key)} * p.shape.size
                                    : of_entry(text + (key - slab.windows + 1) * p.ratio - 1);
    for (int64_t i = team.lane; i < p.shape.size; i += Team::kLanes)
      own[i] += slab.transposed[i * slab.columns + key];
  }
};

/// Back through all that sparse_store() did. A task is one query, key or half of a compressor's.
struct Unprepare : Gradients {
  [[nodiscard]] MXFOUR_INLINE int of_a_token() const {
    return p.shape.heads + 1 + (p.ratio == 0 ? 0 : p.halves());
  }

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const {
    return int64_t{p.sizes.tokens} * of_a_token();
  }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const auto token = static_cast<int>(task / of_a_token());
    const auto which = static_cast<int>(task % of_a_token());
    if (p.shape.size == kMaxSize) return run_as<Spread<kMaxSize / 2, Team>>(team, token, which);
    run_as<Spread<64, Team>>(team, token, which);
  }

 private:
  template <class Head, class Team>
  MXFOUR_INLINE void run_as(Team team, int token, int which) const {
    const Row row = p.row(token);
    if (which > p.shape.heads) return unpool<Head>(team, token, row, which - p.shape.heads - 1);
    if (which == p.shape.heads) {
      return through_norm(team, sums + int64_t{token} * p.shape.size, Head::at(team, p.keys[token]),
                          p.key_gain, row.position)
          .store(keys[token]);
    }
    // A turn keeps the product of the normalised query and its gradient.
    const Head query = Head::at(team, p.queries + p.head_at(token, which));
    Head grad = Head::at(team, queries + p.head_at(token, which));
    const float along = grad.mean_product(query);
    const float factor = p.factors[int64_t{token} * p.shape.heads + which];
    grad.update([&](Pair value, int, Pair own) { return (value - own * along) * factor; }, query);
    turn_back(grad, row.position);
    grad.store(queries + p.head_at(token, which));
  }

  template <class Head>
  MXFOUR_INLINE void turn_back(Head& grad, int position) const {
    grad.template update_last<kTurnedPairs>(
        [&](Pair value, int pair) { return turned_back(value, position, pair); });
  }

  template <class Head, class Team>
  [[nodiscard]] MXFOUR_INLINE Head through_norm(Team team, const float* given, const Head& x,
                                                const float* gain, int position) const {
    Head grad = Head::at(team, given);
    turn_back(grad, position);
    grad.update([&](Pair value, int pair) { return value * Pair::at(gain, pair); });
    const float factor = inverse_rms(x.mean_product(x), 1, p.eps);
    const float slope = grad.mean_product(x) * factor * factor;
    grad.update([&](Pair value, int, Pair own) { return (value - own * slope) * factor; }, x);
    return grad;
  }

  template <class Head, class Team>
  MXFOUR_INLINE void unpool(Team team, int token, const Row& row, int half) const {
    const int64_t size = p.shape.size;
    const int64_t width = p.halves() * size;
    Bf16* out = projected[token] + half * size;
    const int index = row.position / p.ratio + p.halves() - 1 - half;
    const int last = (index + 1) * p.ratio - 1;
    if (last >= row.end) {
      const Head zeros(team, [](int) { return Pair{}; });
      zeros.store(out);
      return zeros.store(out + width);
    }
    const int last_token = token + last - row.position;
    const float* kept = p.pooled + p.slot_of(last_token) * 2 * size;
    const float* values = p.projected[token] + half * size;
    const float* bias = p.sides[0].bias + row.position % p.ratio * width + half * size;
    const Head pooled = Head::at(team, kept);
    const auto put = [&](Pair grad, int pair, Pair sum) {
      const Pair exponent = (Pair::at(values + width, pair) + Pair::at(bias, pair)) * kLog2E -
                            Pair::at(kept + size, pair);
      const Pair share = grad * Pair{two_to(exponent.low), two_to(exponent.high)};
      share.store(out, pair);
      (share * (Pair::at(values, pair) - sum)).store(out + width, pair);
    };
    through_norm(team, of_entry(last_token), pooled, p.sides[0].gain, index * p.ratio)
        .for_each(put, pooled);
  }
};

}  // namespace mxfour::sparse
