// The hyper-connections, a token at a time but for the projection.
#include "cpu/mhc.h"

#include "core/parallel.h"
#include "cpu/kernels.h"
#include "cpu/qdq.h"
#include "cpu/row_math.h"

namespace mxfour::cpu {
namespace {

constexpr int kTaskTokens = 12;

template <class T>
void project_tokens(const Kernels& kernels, const ProjectProblem& p, int64_t first) {
  const int tokens = std::min<int>(kTaskTokens, p.streams.tokens - first);
  const int columns = p.streams.count * p.streams.hidden;
  const T* x = static_cast<const T*>(p.x) + first * columns;
  const Grid3 values{reinterpret_cast<char*>(const_cast<float*>(p.fn)), columns * int64_t{4}, 0};
  const DenseMatrix fn{values, p.mixes, {}, nullptr};
  float sums[kMostMixes / kDenseRows][kTaskTokens][kDenseRows] = {};
  alignas(64) float wide[kTaskTokens][kDenseColumns];
  for (int column = 0; column < columns; column += kDenseColumns) {
    const int count = std::min(kDenseColumns, columns - column);
    for (int t = 0; t < tokens; ++t) {
      const T* from = x + int64_t{t} * columns + column;
      std::fill(std::transform(from, from + count, wide[t], [](T v) { return to_float(v); }),
                std::end(wide[t]), 0);
    }
    for (int row = 0; row < p.mixes; row += kDenseRows) {
      kernels.multiply_dense({DenseFormat::kF32, &fn, 0, row, 1, column, count}, wide[0],
                             kDenseColumns, tokens, sums[row / kDenseRows][0]);
    }
  }
  for (int t = 0; t < tokens; ++t, x += columns) {
    float* out = p.sums + (first + t) * (p.mixes + 1);
    for (int m = 0; m < p.mixes; ++m) out[m] = sums[m / kDenseRows][t][m % kDenseRows];
    out[p.mixes] = dot(x, x, columns);
  }
}

template <class T>
void mix_token(const MixProblem& p, int64_t token) {
  const int n = p.streams.count;
  const int hidden = p.streams.hidden;
  float* mixes = p.mixes + token * (p.count() + 1);
  for (int m = 0; m <= p.count(); ++m) mixes[m] = p.total(token, m);
  p.open<0>(token, mixes);
  if (p.collapsed == nullptr) return;
  const T* x = static_cast<const T*>(p.x) + token * n * hidden;
  const float* pre = (p.given_pre == nullptr ? p.pre : p.given_pre) + token * n;
  T* sum = static_cast<T*>(p.collapsed) + token * hidden;
  combine(sum, hidden, [&](const auto& add) {
    for (int64_t j = 0; j < n; ++j) add(pre[j], x + j * hidden);
  });
  if (p.gain != nullptr)
    normalise(sum, hidden, {p.gain}, p.settings.norm_eps,
              static_cast<T*>(p.normed) + token * hidden);
  if (p.quantised != nullptr) {
    qdq_row(static_cast<Bf16*>(p.normed) + token * hidden, hidden, p.qdq_block,
            p.quantised + token * hidden);
  }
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
  const float* grads = p.grad_mixes + token * (p.mixes + 1);
  combine(static_cast<T*>(p.grad_x) + row * hidden, hidden, [&](const auto& add) {
    for (int m = 0; m < p.mixes; ++m) add(grads[m], p.fn + (m * n + row % n) * hidden);
    add(grads[p.mixes], static_cast<const T*>(p.x) + row * hidden);
    if (p.addend != nullptr) add(1, static_cast<const T*>(p.addend) + row * hidden);
    if (p.pre != nullptr) add(p.pre[row], static_cast<const T*>(p.grad_collapsed) + token * hidden);
  });
}

}  // namespace

int slices(int /*columns*/) { return 1; }

void project(const ProjectProblem& problem, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    parallel_for(context.threads, ceil_div(problem.streams.tokens, kTaskTokens),
                 [&](int64_t task) { project_tokens<T>(kernels, problem, task * kTaskTokens); });
  });
}

void mix(const MixProblem& problem, Device /*device*/, const Context& context) {
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    parallel_for(context.threads, problem.streams.tokens, [&](int64_t token) {
      problem.grad_mixes == nullptr ? mix_token<T>(problem, token)
                                    : problem.differentiate<0>(token);
    });
  });
}

void blend(const BlendProblem& problem, Device device, const Context& context) {
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    parallel_for(context.threads, problem.streams.tokens, [&](int64_t token) {
      (problem.backward ? blend_token_backward<T> : blend_token<T>)(problem, token);
    });
  });
  if (problem.next.fn != nullptr) project(problem.next, device, context);
}

void input_gradient(const InputGradientProblem& problem, Device /*device*/,
                    const Context& context) {
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    parallel_for(context.threads, int64_t{problem.streams.tokens} * problem.streams.count,
                 [&](int64_t row) { input_gradient_row<T>(problem, row); });
  });
}

}  // namespace mxfour::cpu
