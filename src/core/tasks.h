// Small steps that are written once for both devices. Each has so many tasks(), and a team of lanes
// (core/spread.h) takes one with run(team, task).
#pragma once

#include <variant>

#include "core/sample_problem.h"
#include "core/sparse/gradient.h"
#include "core/sparse/store.h"
#include "format/arithmetic.h"
#include "mxfour/drafting.h"

namespace mxfour {

/// A step whose result an FP8 projection reads, so it also quantises that. A task is one block.
struct BeforeFp8 {
  static constexpr int kBlock = 128;

  int tokens;
  int columns;
  int qdq_block;  // kBlock, 32, or 0 for none
  Rows<const Bf16> x;
  Rows<Bf16> out;

  [[nodiscard]] MXFOUR_INLINE int blocks() const { return ceil_div(columns, kBlock); }
  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return int64_t{tokens} * blocks(); }

  /// From make(pair of the row).
  template <class Team, class Make>
  MXFOUR_INLINE void write(Team team, int64_t task, const Make& make) const {
    const int first = static_cast<int>(task % blocks()) * kBlock / 2;
    const auto is_inside = [&](int pair) { return first + pair < columns / 2; };
    Spread<kBlock / 2, Team> block(
        team, [&](int pair) { return is_inside(pair) ? make(first + pair).rounded() : Pair{}; });
    if (qdq_block == kBlock) block = sparse::quantised<kBlock>(block);
    if (qdq_block == 32) block = sparse::quantised<32>(block);
    block.for_each([&](Pair value, int pair) {
      if (is_inside(pair)) value.store(out[task / blocks()], first + pair);
    });
  }
};

struct NormBeforeFp8 : BeforeFp8 {
  const float* gain;
  float eps;

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const Bf16* row = x[task / blocks()];
    Pair squares;
    MXFOUR_UNROLL(8)
    for (int pair = team.lane; pair < columns / 2; pair += Team::kLanes)
      squares = squares + Pair::at(row, pair) * Pair::at(row, pair);
    const float factor = inverse_rms(team.sum(squares.low + squares.high), columns, eps);
    write(team, task,
          [&](int pair) { return Pair::at(gain, pair) * (Pair::at(row, pair) * factor); });
  }
};

/// Its backward pass. A task is a token.
struct Unnorm {
  int tokens;
  int columns;
  const float* gain;
  float eps;
  Rows<const Bf16> x;
  Rows<const Bf16> grad;
  Rows<Bf16> grad_x;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return tokens; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t token) const {
    const auto given = [&](int pair) { return Pair::at(gain, pair) * Pair::at(grad[token], pair); };
    Pair squares;
    Pair along;
    for (int pair = team.lane; pair < columns / 2; pair += Team::kLanes) {
      const Pair value = Pair::at(x[token], pair);
      squares = squares + value * value;
      along = along + value * given(pair);
    }
    const float factor = inverse_rms(team.sum(squares.low + squares.high), columns, eps);
    const float slope = team.sum(along.low + along.high) * factor * factor / columns;
    for (int pair = team.lane; pair < columns / 2; pair += Team::kLanes)
      ((given(pair) - Pair::at(x[token], pair) * slope) * factor).store(grad_x[token], pair);
  }
};

/// A shared expert's or a plain MLP's activation. A row of `x` has the gates, and then up.
struct ActivateBeforeFp8 : BeforeFp8 {
  float limit;

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const Bf16* row = x[task / blocks()];
    write(team, task, [&](int pair) {
      const Pair gate = Pair::at(row, pair);
      const Pair up = Pair::at(row + columns, pair);
      return Pair{activate(Recipe::kDeepSeekV4, gate.low, up.low, limit, 1),
                  activate(Recipe::kDeepSeekV4, gate.high, up.high, limit, 1)};
    });
  }
};

/// Its backward pass. A task is a token.
struct Deactivate {
  int tokens;
  int columns;
  float limit;
  Rows<const Bf16> x;
  Rows<const Bf16> grad;
  Rows<Bf16> grad_x;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return tokens; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t token) const {
    for (int pair = team.lane; pair < columns / 2; pair += Team::kLanes) {
      const Pair gate = Pair::at(x[token], pair);
      const Pair up = Pair::at(x[token] + columns, pair);
      const Pair given = Pair::at(grad[token], pair);
      const Slopes low = differentiate(Recipe::kDeepSeekV4, gate.low, up.low, limit);
      const Slopes high = differentiate(Recipe::kDeepSeekV4, gate.high, up.high, limit);
      (given * Pair{low.gate, high.gate}).store(grad_x[token], pair);
      (given * Pair{low.up, high.up}).store(grad_x[token] + columns, pair);
    }
  }
};

/// Each token's experts, from a table.
struct RouteByToken {
  int count;
  int top_k;
  const int32_t* tokens;  // the complement of a row of `drawn` stands for its token
  const Scored* drawn;
  const int64_t* table;
  int32_t* ids;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return count; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t row) const {
    const int64_t token =
        tokens[row] < 0 ? drawn[int64_t{~tokens[row]} * kScoredARow].token : tokens[row];
    for (int i = team.lane; i < top_k; i += Team::kLanes)
      ids[row * top_k + i] = static_cast<int32_t>(table[token * top_k + i]);
  }
};

/// The mean of each token's streams, for a drafter.
struct Tap {
  static constexpr int kPairs = 128;  // in a task

  int tokens;
  int columns;
  int streams;
  Rows<const Bf16> x;
  Rows<Bf16> out;

  [[nodiscard]] MXFOUR_INLINE int parts() const { return ceil_div(columns / 2, kPairs); }
  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return int64_t{tokens} * parts(); }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t task) const {
    const int first = static_cast<int>(task % parts()) * kPairs;
    const auto mean = [&](int pair) {
      Pair sum;
      for (int64_t i = 0; i < streams && first + pair < columns / 2; ++i)
        sum = sum + Pair::at(x[task / parts()] + i * columns, first + pair);
      return sum * (1.0F / static_cast<float>(streams));
    };
    Spread<kPairs, Team>(team, mean).for_each([&](Pair value, int pair) {
      if (first + pair < columns / 2) value.store(out[task / parts()], first + pair);
    });
  }
};

/// The gates by which V4.1's first sublayer reads the first stream alone.
struct FirstStream {
  int tokens;
  int streams;
  float* pre;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return tokens; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t token) const {
    for (int i = team.lane; i < streams; i += Team::kLanes) pre[token * streams + i] = i == 0;
  }
};

/// From a block drafter's draws to its guesses. All rows go by place in the block, then by anchor.
struct Judge {
  int anchors;
  int places;
  int columns;
  int rank;
  const Scored* drawn;
  const float* weights;  // of a confidence head: [columns + rank], and its bias. Or null
  Rows<const Bf16> states;
  Rows<const Bf16> previous;
  Guess* guesses;

  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return int64_t{anchors} * places; }

  template <class Team>
  MXFOUR_INLINE void run(Team team, int64_t row) const {
    const int place = static_cast<int>(row) / anchors;
    auto evidence = static_cast<float>(place);
    if (weights != nullptr) {
      Pair sum;
      MXFOUR_UNROLL(16)
      for (int pair = team.lane; pair < columns / 2; pair += Team::kLanes)
        sum = sum + Pair::at(weights, pair) * Pair::at(states[row], pair);
      for (int pair = team.lane; pair < rank / 2; pair += Team::kLanes)
        sum = sum + Pair::at(weights + columns, pair) * Pair::at(previous[row], pair);
      evidence = kEvidenceLevels * sigmoid(team.sum(sum.low + sum.high) + weights[columns + rank]);
    }
    if (team.lane != 0) return;
    guesses[row] = {drawn[row * kScoredARow].token,
                    static_cast<int>(fminf(fmaxf(evidence, 0), kEvidenceLevels - 1))};
  }
};

using Tasks = std::variant<NormBeforeFp8, Unnorm, ActivateBeforeFp8, Deactivate, RouteByToken, Tap,
                           FirstStream, Judge, sparse::Remember, sparse::Gather, sparse::Weigh,
                           sparse::Collect, sparse::Unprepare>;

}  // namespace mxfour
