// Small steps that are written once for both devices. Each has so many tasks(), and a team of lanes
// (core/spread.h) takes one with run(team, task).
#pragma once

#include <variant>

#include "core/sample_problem.h"
#include "core/sparse/gradient.h"
#include "format/arithmetic.h"
#include "format/qdq.h"

namespace mxfour {

/// A step whose result an FP8 projection reads, so it also quantises that. A task is one block.
struct BeforeFp8 {
  static constexpr int kBlock = qdq_block(Recipe::kDeepSeekV4);

  int tokens;
  int columns;
  bool quantises;
  Rows<const Bf16> x;
  Rows<Bf16> out;

  [[nodiscard]] MXFOUR_INLINE int blocks() const { return ceil_div(columns, kBlock); }
  [[nodiscard]] MXFOUR_INLINE int64_t tasks() const { return int64_t{tokens} * blocks(); }

  /// From make(pair of the row).
  template <class Team, class Make>
  MXFOUR_INLINE void write(Team team, int64_t task, const Make& make) const {
    const int first = static_cast<int>(task % blocks()) * kBlock / 2;
    const auto is_inside = [&](int pair) { return first + pair < columns / 2; };
    const Spread<kBlock / 2, Team> block(
        team, [&](int pair) { return is_inside(pair) ? make(first + pair).rounded() : Pair{}; });
    const auto put = [&](Pair value, int pair, Pair largest) {
      const QdqScale scale(to_bits(largest.low) >> 16);
      if (quantises) value = {scale(value.low), scale(value.high)};
      if (is_inside(pair)) value.store(out[task / blocks()], first + pair);
    };
    block.for_each(put, block.template largest<kBlock>());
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

/// A shared expert's activation. A row of `x` has the gates, and then up.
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

using Tasks = std::variant<NormBeforeFp8, Unnorm, ActivateBeforeFp8, Deactivate, RouteByToken,
                           sparse::Gather, sparse::Weigh, sparse::Collect, sparse::Unprepare>;

}  // namespace mxfour
