#include "cpu/rows.h"

#include "core/parallel.h"
#include "core/router.h"
#include "cpu/alone.h"
#include "cpu/row_math.h"

namespace mxfour::cpu {
namespace {

template <class T>
void norm_row(const NormProblem& p, int64_t first) {
  const T* x = static_cast<const T*>(p.x) + first;
  if (p.branch != nullptr) {
    const T* branch = static_cast<const T*>(p.branch) + first;
    T* sum = static_cast<T*>(p.sum) + first;
    for (int i = 0; i < p.columns; ++i) {
      T scaled;
      assign(scaled, to_float(branch[i]) * p.branch_scale);
      assign(sum[i], to_float(x[i]) + to_float(scaled));
    }
    x = sum;
  }
  normalise(x, p.columns, p.gain, p.eps, static_cast<T*>(p.out) + first);
}

template <class T>
void norm_row_backward(const NormProblem& p, int64_t first) {
  const T* x = static_cast<const T*>(p.x) + first;
  const auto at = [&](const void* rows, int i) {
    return rows == nullptr ? 0 : to_float(static_cast<const T*>(rows)[first + i]);
  };
  const auto grad = [&](int i) { return p.gain[i] * (at(p.grad_out, i) + at(p.more_grad_out, i)); };
  const float factor = inverse_rms(dot(x, x, p.columns), p.columns, p.eps);
  double along = 0;
  for (int i = 0; i < p.columns; ++i) along += grad(i) * to_float(x[i]);
  const float slope = static_cast<float>(along) * factor * factor / p.columns;
  T* out = static_cast<T*>(p.out) + first;
  for (int i = 0; i < p.columns; ++i)
    assign(out[i], (grad(i) - slope * to_float(x[i])) * factor + at(p.residual, i));
}

template <class T>
void rope_token(const RopeProblem& p, int64_t token) {
  RopeProblem::Turn turns[Rotation::kMaxPairs] = {};
  for (int pair = 0; pair < p.pairs; ++pair) turns[pair] = p.turn(token, pair);
  for (int64_t head = token * p.heads; head < (token + 1) * p.heads; ++head) {
    const T* x = static_cast<const T*>(p.x) + head * p.size;
    T* out = static_cast<T*>(p.out) + head * p.size;
    for (int i = 0; i < p.size; ++i) assign(out[i], p.turned(x, turns, i));
  }
}

}  // namespace

void norm(const NormProblem& p, Device /*device*/, const Context& context) {
  with_type(p.is_f32, [&]<class T>(T) {
    parallel_for(context.threads, p.rows, [&](int64_t row) {
      (p.grad_out == nullptr ? norm_row<T> : norm_row_backward<T>)(p, row * p.columns);
    });
  });
}

void rope(const RopeProblem& p, Device /*device*/, const Context& context) {
  with_type(p.is_f32, [&]<class T>(T) {
    parallel_for(context.threads, p.tokens, [&](int64_t token) { rope_token<T>(p, token); });
  });
}

void route(const RouteProblem& p, Device /*device*/, const Context& context) {
  with_type(p.is_f32, [&]<class T>(T) {
    parallel_for(context.threads, p.tokens,
                 [&](int64_t token) { TokenRouter<T, Alone>(p, token, {}).run(); });
  });
}

}  // namespace mxfour::cpu
