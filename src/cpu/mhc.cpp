// The hyper-connections, a token at a time. Memory bounds them, so the compiler's vectors will do.
#include "cpu/mhc.h"

#include <algorithm>
#include <numeric>

#include "core/parallel.h"

namespace mxfour::cpu {
namespace {

template <class T>
float dot(const T* a, const T* b, int count) {
  constexpr int kLanes = 16;  // separate sums, which the compiler can vectorise
  float sums[kLanes] = {};
  const int whole = count - count % kLanes;
  for (int first = 0; first < whole; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += to_float(a[first + i]) * to_float(b[first + i]);
  }
  for (int i = whole; i < count; ++i) sums[i - whole] += to_float(a[i]) * to_float(b[i]);
  return std::accumulate(sums, sums + kLanes, 0.0F);
}

/// out = the sum of all that terms(add) passes to add(weight, row), rounded once.
template <class T, class Terms>
void combine(T* out, int count, const Terms& terms) {
  constexpr int kChunk = 512;
  for (int first = 0; first < count; first += kChunk) {
    const int own = std::min(kChunk, count - first);
    float sums[kChunk] = {};
    terms([&](float weight, const auto* row) {
      for (int i = 0; i < own; ++i) sums[i] += weight * to_float(row[first + i]);
    });
    for (int i = 0; i < own; ++i) assign(out[first + i], sums[i]);
  }
}

template <class T>
void mix_token(const MixProblem& p, int64_t token) {
  const int n = p.streams.count;
  const int hidden = p.streams.hidden;
  const T* x = static_cast<const T*>(p.x) + token * n * hidden;
  p.inverse_rms[token] = 1 / std::sqrt(dot(x, x, n * hidden) / (n * hidden) + p.settings.norm_eps);
  const Gates<0> gates = p.gates<0>(token, p.inverse_rms[token]);
  float* pre = p.pre + token * n;
  for (int i = 0; i < n; ++i) pre[i] = gates.pre(i);
  if (p.post != nullptr) gates.rest(p.post + token * n, p.comb + token * n * n);
  if (p.collapsed == nullptr) return;
  combine(static_cast<T*>(p.collapsed) + token * hidden, hidden, [&](const auto& add) {
    for (int64_t j = 0; j < n; ++j) add(pre[j], x + j * hidden);
  });
}

template <class T>
void blend_token(const BlendProblem& p, int64_t token) {
  for (int k = 0; k < p.targets; ++k) {
    combine(p.target<T>(token, k), p.streams.hidden, [&](const auto& add) {
      for (int j = 0; j < p.sources(); ++j)
        add(p.weights(p.in, token, j)[k], p.source<T>(p.in, token, j));
    });
  }
}

template <class T>
void blend_token_backward(const BlendProblem& p, int64_t token) {
  for (int j = 0; j < p.sources(); ++j) {
    if (T* grad = p.source<T>(p.gradients, token, j)) {
      combine(grad, p.streams.hidden, [&](const auto& add) {
        for (int k = 0; k < p.targets; ++k)
          add(p.weights(p.in, token, j)[k], p.target<T>(token, k));
      });
    }
    float* dots = p.weights(p.gradients, token, j);
    for (int k = 0; dots != nullptr && k < p.targets; ++k)
      dots[k] = dot(p.source<T>(p.in, token, j), p.target<T>(token, k), p.streams.hidden);
  }
}

template <class T>
void input_gradient_row(const InputGradientProblem& p, int64_t row) {
  const int64_t n = p.streams.count;
  const int hidden = p.streams.hidden;
  const int64_t token = row / n;
  combine(static_cast<T*>(p.grad_x) + row * hidden, hidden, [&](const auto& add) {
    for (int m = 0; m < p.mixes; ++m)
      add(p.grad_projected[token * p.mixes + m], p.fn + (m * n + row % n) * hidden);
    add(p.slope[token], static_cast<const T*>(p.x) + row * hidden);
    if (p.pre != nullptr) add(p.pre[row], static_cast<const T*>(p.grad_collapsed) + token * hidden);
  });
}

}  // namespace

void mix(const MixProblem& problem, Device /*device*/, const Context& context) {
  problem.streams.with_type([&]<class T>(T) {
    parallel_for(context.threads, problem.streams.tokens, [&](int64_t token) {
      problem.grad_logits == nullptr ? mix_token<T>(problem, token)
                                     : problem.differentiate<0>(token);
    });
  });
}

void blend(const BlendProblem& problem, Device /*device*/, const Context& context) {
  problem.streams.with_type([&]<class T>(T) {
    parallel_for(context.threads, problem.streams.tokens, [&](int64_t token) {
      (problem.backward ? blend_token_backward<T> : blend_token<T>)(problem, token);
    });
  });
}

void input_gradient(const InputGradientProblem& problem, Device /*device*/,
                    const Context& context) {
  problem.streams.with_type([&]<class T>(T) {
    parallel_for(context.threads, int64_t{problem.streams.tokens} * problem.streams.count,
                 [&](int64_t row) { input_gradient_row<T>(problem, row); });
  });
}

}  // namespace mxfour::cpu
