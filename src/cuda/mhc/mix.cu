// The gates, and their gradients.
#include "cuda/mhc/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps =
    8;  // that read the streams; one more may run Sinkhorn's iterations beside them
constexpr int kReaders = 32 * kWarps;

/// A block for each token. Collapsing reads the streams a second time, from the cache.
template <class T, int kWidth, int kStreams>
__global__ void __launch_bounds__(kReaders + 32) mix_kernel(const MixProblem p) {
  using Row = Values<T, kWidth>;
  constexpr int kMost = kStreams > 0 ? kStreams : MhcSite::kMaxStreams;
  __shared__ float squares[kWarps];
  const int n = kStreams > 0 ? kStreams : p.streams.count;
  const int hidden = p.streams.hidden;
  const int64_t token = blockIdx.x;
  const T* x = static_cast<const T*>(p.x) + token * n * hidden;
  ptx::follow_previous_kernel();

  if (threadIdx.x < kReaders) {
    float sum = 0;
#pragma unroll 8
    for (int column = threadIdx.x * kWidth; column < n * hidden; column += kReaders * kWidth) {
      const Row values = Row::at(x, column);
      sum = values.dot(values, sum);
    }
    squares[threadIdx.x / 32] = sum_over_warp(sum);
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (const float part : squares) sum += part;
  const float inverse_rms = rsqrtf(sum / (n * hidden) + p.settings.norm_eps);
  const Gates<kStreams> gates = p.gates<kStreams>(token, inverse_rms);
  if (threadIdx.x == kReaders && p.post != nullptr)
    gates.rest(p.post + token * n, p.comb + token * n * n);
  if (threadIdx.x >= kReaders) return;

  const float own = gates.pre(min(threadIdx.x % 32, n - 1));
  if (threadIdx.x < n) p.pre[token * n + threadIdx.x] = own;
  if (threadIdx.x == 0) p.inverse_rms[token] = inverse_rms;
  if (p.collapsed == nullptr) return;
  float pre[kMost];
#pragma unroll
  for (int j = 0; j < kMost; ++j) pre[j] = __shfl_sync(~0U, own, j);
#pragma unroll 2
  for (int column = threadIdx.x * kWidth; column < hidden; column += kReaders * kWidth) {
    float sums[kWidth] = {};
#pragma unroll
    for (int j = 0; j < kMost; ++j) {
      if (j < n) Row::at(x + j * hidden, column).add_to(sums, pre[j]);
    }
    Row::store(static_cast<T*>(p.collapsed) + token * hidden, column, sums);
  }
}

// A block would wait longer for its one thread's iterations than for the streams. So from this many
// tokens on, post and comb get a kernel with a thread for each token.
constexpr int kManyTokens = 1024;

template <int kStreams>
__global__ void rest_kernel(const MixProblem p) {
  ptx::follow_previous_kernel();
  const int64_t token = blockIdx.x * blockDim.x + threadIdx.x;
  const int n = p.streams.count;
  if (token < p.streams.tokens)
    p.gates<kStreams>(token, p.inverse_rms[token]).rest(p.post + token * n, p.comb + token * n * n);
}

template <int kStreams>
__global__ void mix_backward_kernel(const MixProblem p) {
  ptx::follow_previous_kernel();
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token < p.streams.tokens) p.differentiate<kStreams>(token);
}

// The streams' gradient is a thin product. A thread keeps four columns of fn, and walks down this
// many tokens, a few at a time.
constexpr int kTokens = 64;
constexpr int kAtOnce = 8;
constexpr int kThreads = 128;
constexpr int kTunedMixes = 24;
constexpr int kMostMixes = MhcSite::kMaxStreams * (MhcSite::kMaxStreams + 2);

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
    grads[i / mixes][i % mixes] = p.grad_projected[first * mixes + i];
  if (threadIdx.x < count) slopes[threadIdx.x] = p.slope[first + threadIdx.x];
  for (int i = threadIdx.x; collapses && i < count * n; i += kThreads)
    pres[i] = p.pre[first * n + i];
  __syncthreads();
  if (column >= columns) return;

  const T* x = static_cast<const T*>(p.x) + first * columns + column;
  const T* branch = collapses
                        ? static_cast<const T*>(p.grad_collapsed) + first * hidden + column % hidden
                        : nullptr;
  const float* pre = pres + column / hidden;
  T* out = static_cast<T*>(p.grad_x) + first * columns + column;
  Row xs[kAtOnce];
  Row branches[kAtOnce] = {};
  const auto fetch = [&](int slot, int token) {
    if (token >= count) return;
    xs[slot] = Row::at(x, token * columns);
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
      float sums[kWidth] = {};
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
      Row::store(out, token * columns, sums);
    }
  }
}

}  // namespace

void mix(const MixProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const int tokens = problem.streams.tokens;
  if (problem.grad_logits != nullptr) {
    return stream.launch(
        problem.streams.count == 4 ? mix_backward_kernel<4> : mix_backward_kernel<0>,
        {.x = ceil_div(tokens, 64), .threads = 64}, problem);
  }
  with_layout(
      problem.streams, {problem.x, problem.collapsed}, [&]<class T, int kWidth, int kStreams> {
        const auto kernel = mix_kernel<T, kWidth, kStreams>;
        if (tokens < kManyTokens || problem.post == nullptr)
          return stream.launch(kernel, {.x = tokens, .threads = kReaders + 32}, problem);
        stream.launch(kernel, {.x = tokens, .threads = kReaders}, problem);
        stream.launch(rest_kernel<kStreams>, {.x = ceil_div(tokens, 64), .threads = 64}, problem);
      });
}

void input_gradient(const InputGradientProblem& problem, Device device, const Context& context) {
  const Streams& streams = problem.streams;
  with_layout(streams, {problem.x, problem.fn, problem.grad_collapsed, problem.grad_x},
              [&]<class T, int kWidth, int> {
                constexpr int kOwn = kWidth > 1 ? 4 : 1;
                Stream(device, context)
                    .launch(problem.mixes == kTunedMixes
                                ? input_gradient_kernel<T, kOwn, kTunedMixes>
                                : input_gradient_kernel<T, kOwn, 0>,
                            {.x = ceil_div(streams.tokens, kTokens) *
                                  ceil_div(streams.count * streams.hidden, kThreads * kOwn),
                             .threads = kThreads},
                            problem);
              });
}

}  // namespace mxfour::cuda
