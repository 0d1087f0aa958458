// The streams' gradient at a mix.
#include "cuda/mhc/layout.cuh"

namespace mxfour::cuda {
namespace {

// It is a thin product. A thread keeps four columns of fn, and walks down this
// many tokens, a few at a time.
constexpr int kTokens = 60;
constexpr int kAtOnce = 6;
constexpr int kThreads = 128;
constexpr int kTunedMixes = 24;

/// With `kMixes` 0, any number of them, and fn is read again for each token.
template <class T, int kWidth, int kMixes>
__global__ void __launch_bounds__(kThreads, 3) input_gradient_kernel(const InputGradientProblem p) {
  using Row = Values<T, kWidth>;
  using Fn = Values<float, kWidth>;
  __shared__ __align__(16) float grads[kTokens][kMixes > 0 ? kMixes : kMostMixes];
  __shared__ float slopes[kTokens];
  __shared__ float pres[kTokens * MhcSite::kMaxStreams];
  const int mixes = kMixes > 0 ? kMixes : p.mixes;
  const int n = p.streams.count;
  const int hidden = p.streams.hidden;
  const int columns = n * hidden;
  const auto [group, column] = place_of_thread<kThreads, kWidth>(columns);
  const int64_t first = group * kTokens;
  const int count = min(kTokens, p.streams.tokens - group * kTokens);
  const bool collapses = p.pre != nullptr;
  ptx::follow_previous_kernel();

  Fn fn[kMixes > 0 ? kMixes : 1];
#pragma unroll
  for (int m = 0; m < kMixes; ++m)
    fn[m] = Fn::at(p.fn + m * columns, column < columns ? column : 0);
#pragma unroll 4
  for (int i = threadIdx.x; i < count * mixes; i += kThreads)
    grads[i / mixes][i % mixes] = p.grad_mixes[(first + i / mixes) * (mixes + 1) + i % mixes];
  if (threadIdx.x < count)
    slopes[threadIdx.x] = p.grad_mixes[(first + threadIdx.x) * (mixes + 1) + mixes];
  for (int i = threadIdx.x; collapses && i < count * n; i += kThreads)
    pres[i] = p.pre[first * n + i];
  __syncthreads();
  if (column >= columns) return;

  const T* x = static_cast<const T*>(p.x) + first * columns + column;
  const T* branch = collapses
                        ? static_cast<const T*>(p.grad_collapsed) + first * hidden + column % hidden
                        : nullptr;
  const T* addend =
      p.addend == nullptr ? nullptr : static_cast<const T*>(p.addend) + first * columns + column;
  const float* pre = pres + column / hidden;
  T* out = static_cast<T*>(p.grad_x) + first * columns + column;
  Row xs[kAtOnce];
  Row branches[kAtOnce] = {};
  Row addends[kAtOnce] = {};
  const auto fetch = [&](int slot, int token) {
    if (token >= count) return;
    xs[slot] = Row::at(x, token * columns);
    if (addend != nullptr) addends[slot] = Row::at(addend, token * columns);
    if (collapses) branches[slot] = Row::at(branch, token * hidden);
  };
#pragma unroll
  for (int slot = 0; slot < kAtOnce; ++slot) fetch(slot, slot);
#pragma unroll 1
  for (int start = 0; start < count; start += kAtOnce) {
#pragma unroll
    for (int slot = 0; slot < kAtOnce; ++slot) {
      const int token = start + slot;
      if (token >= count) return;
      float sums[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] = addends[slot][i];
      xs[slot].add_to(sums, slopes[token]);
      if (collapses) branches[slot].add_to(sums, pre[token * n]);
      fetch(slot, token + kAtOnce);
      if constexpr (kMixes > 0) {
#pragma unroll
        for (int m = 0; m < kMixes; ++m) fn[m].add_to(sums, grads[token][m]);
      } else {
#pragma unroll 4
        for (int m = 0; m < mixes; ++m)
          Fn::at(p.fn + m * columns, column).add_to(sums, grads[token][m]);
      }
      Row::of(sums).store(out, token * columns);
    }
  }
}

}  // namespace

void input_gradient(const InputGradientProblem& problem, Device device, const Context& context) {
  const Streams& streams = problem.streams;
  with_layout(
      streams, {problem.x, problem.fn, problem.grad_collapsed, problem.addend, problem.grad_x},
      [&]<class T, int kWidth, int> {
        constexpr int kOwn = kWidth > 1 ? 4 : 1;
        Stream(device, context)
            .launch(problem.mixes == kTunedMixes ? input_gradient_kernel<T, kOwn, kTunedMixes>
                                                 : input_gradient_kernel<T, kOwn, 0>,
                    {.x = ceil_div(streams.tokens, kTokens) *
                          ceil_div(streams.count * streams.hidden, kThreads * kOwn),
                     .threads = kThreads},
                    problem);
      });
}

}  // namespace mxfour::cuda
