// The hyper-connections.
#include "cpu/mhc.h"

#include "core/parallel.h"
#include "cpu/kernels.h"
#include "cpu/qdq.h"
#include "cpu/row_math.h"

namespace mxfour::cpu {
namespace {

constexpr int kTaskTokens = 12;

// So that threads share even one token.
constexpr int kSliceColumns = 4 * kDenseColumns;
constexpr int kBlendColumns = 2048;

template <class T>
void project_slice(const Kernels& kernels, const ProjectProblem& p, int64_t first, int slice) {
  const int tokens = std::min<int>(kTaskTokens, p.streams.tokens - first);
  const int columns = p.streams.count * p.streams.hidden;
  const int end = std::min(columns, (slice + 1) * kSliceColumns);
  const T* x = static_cast<const T*>(p.x) + first * columns;
  const Grid3 values{reinterpret_cast<char*>(const_cast<float*>(p.fn)), columns * int64_t{4}, 0};
  const DenseMatrix fn{values, p.mixes, {}, nullptr};
  float sums[kMostMixes / kDenseRows][kTaskTokens][kDenseRows] = {};
  const int tiles = ceil_div(p.mixes, kDenseRows);
  float squares[kTaskTokens] = {};
  alignas(64) float wide[kTaskTokens][kDenseColumns + kDensePadding];
  for (int column = slice * kSliceColumns; column < end; column += kDenseColumns) {
    const int count = std::min(kDenseColumns, end - column);
    for (int t = 0; t < tokens; ++t) {
      const T* from = x + int64_t{t} * columns + column;
      std::fill(std::transform(from, from + count, wide[t], [](T v) { return to_float(v); }),
                std::end(wide[t]), 0);
      squares[t] += kernels.dot(wide[t], wide[t], kDenseColumns);
    }
    for (int tile = 0; tile < tiles; ++tile) {
      kernels.multiply_dense({DenseFormat::kF32, &fn, 0, tile, tiles, column, count}, wide[0],
                             std::ssize(wide[0]), tokens, sums[tile][0]);
    }
  }
  for (int t = 0; t < tokens; ++t) {
    float* out = p.sums + ((first + t) * p.slices + slice) * (p.mixes + 1);
    for (int m = 0; m < p.mixes; ++m) out[m] = sums[m % tiles][t][m / tiles];
    out[p.mixes] = squares[t];
  }
}

/// Target k = the sum over j of weight(j, k) times source(j), rounded once, from column `first` to
/// `end`.
template <class T>
void blend_rows(const Kernels& kernels, int sources, int targets, int first, int end,
                const auto& source, const auto& weight, const auto& target) {
  constexpr int kMost = MhcSite::kMaxStreams + 1;
  constexpr int kChunk = 512;
  alignas(64) float wide[kMost][kChunk + kDensePadding];
  const float* rows[kMost];
  for (; first < end; first += kChunk) {
    const int count = std::min(kChunk, end - first);
    for (int j = 0; j < sources; ++j) {
      const T* from = source(j) + first;
      std::fill(std::transform(from, from + count, wide[j], [](T v) { return to_float(v); }),
                std::end(wide[j]), 0);
      rows[j] = wide[j];
    }
    for (int k = 0; k < targets; ++k) {
      float weights[kMost];
      for (int j = 0; j < sources; ++j) weights[j] = weight(j, k);
      alignas(64) float sums[kChunk] = {};
      kernels.add_rows(rows, weights, sources, 0, round_up(count, mxfp4::kBlock), sums);
      T* out = target(k) + first;
      for (int i = 0; i < count; ++i) assign(out[i], sums[i]);
    }
  }
}

template <class T>
void mix_token(const Kernels& kernels, const MixProblem& p, int64_t token) {
  const int n = p.streams.count;
  const int hidden = p.streams.hidden;
  float* mixes = p.mixes + token * (p.count() + 1);
  for (int m = 0; m <= p.count(); ++m) mixes[m] = p.total(token, m);
  p.open<0>(p.settings, token, mixes);
  if (p.collapsed == nullptr) return;
  const T* x = static_cast<const T*>(p.x) + token * n * hidden;
  const float* pre = (p.given_pre == nullptr ? p.pre : p.given_pre) + token * n;
  T* sum = static_cast<T*>(p.collapsed) + token * hidden;
  blend_rows<T>(
      kernels, n, 1, 0, hidden, [&](int64_t j) { return x + j * hidden; },
      [&](int j, int) { return pre[j]; }, [&](int) { return sum; });
  if (p.gain != nullptr)
    normalise(sum, hidden, {p.gain}, p.settings.norm_eps,
              static_cast<T*>(p.normed) + token * hidden);
  if (p.quantised != nullptr) {
    qdq_row(static_cast<Bf16*>(p.normed) + token * hidden, hidden, p.qdq_block,
            p.quantised + token * hidden);
  }
}

template <class T>
void blend_part(const Kernels& kernels, const BlendProblem& p, int64_t token, int part) {
  blend_rows<T>(
      kernels, p.sources(), p.targets, part * kBlendColumns,
      std::min(p.streams.hidden, (part + 1) * kBlendColumns),
      [&](int j) { return p.source<T>(p.in, token, j); },
      [&](int j, int k) { return p.weights(p.in, token, j)[k]; },
      [&](int k) { return p.target<T>(token, k); });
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

int slices(int columns) { return ceil_div(columns, kSliceColumns); }

void project(const ProjectProblem& problem, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    const int64_t tasks = ceil_div(problem.streams.tokens, kTaskTokens) * int64_t{problem.slices};
    parallel_for(context.threads, tasks, [&](int64_t task) {
      project_slice<T>(kernels, problem, task / problem.slices * kTaskTokens,
                       task % problem.slices);
    });
  });
}

void mix(const MixProblem& problem, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    parallel_for(context.threads, problem.streams.tokens, [&](int64_t token) {
      if (problem.grad_mixes == nullptr) return mix_token<T>(kernels, problem, token);
      float record[2 * MhcSite::kMaxIterations * MhcSite::kMaxStreams];
      problem.differentiate<0>(token, record);
    });
  });
}

void blend(const BlendProblem& problem, Device device, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  const int64_t parts = problem.backward ? 1 : ceil_div(problem.streams.hidden, kBlendColumns);
  with_type(problem.streams.are_f32, [&]<class T>(T) {
    parallel_for(context.threads, problem.streams.tokens * parts, [&](int64_t task) {
      problem.backward ? blend_token_backward<T>(problem, task)
                       : blend_part<T>(kernels, problem, task / parts, task % parts);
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
