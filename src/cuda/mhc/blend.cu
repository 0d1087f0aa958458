// Collapsing and expanding the streams, and the gradients of both.
#include "cuda/mhc/layout.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

/// One token's part of a blend, with its weights in shared memory.
template <class T, int kWidth, int kStreams, bool kCollapses>
struct Blend {
  using Row = Values<T, kWidth>;
  static constexpr int kMost = kStreams > 0 ? kStreams : MhcSite::kMaxStreams;
  static constexpr int kTargets = kCollapses ? 1 : kMost;  // at most, like the sources
  static constexpr int kSources = kMost + 1;
  using Matrix = float[kSources][kTargets];

  /// Known to the compiler where it can be, which then widens each row only once.
  static __device__ __forceinline__ bool has_source(const BlendProblem& p, int j) {
    return j < kStreams || j < p.sources();
  }

  static __device__ __forceinline__ bool has_target(const BlendProblem& p, int k) {
    return k < kStreams || k < p.targets;
  }

  /// Visits the pair of a source and a target that is this thread's, if there is one.
  template <class Visit>
  static __device__ __forceinline__ void for_own_pair(const BlendProblem& p, const Visit& visit) {
    const int j = threadIdx.x / kTargets;
    const int k = threadIdx.x % kTargets;
    if (j < p.sources() && k < p.targets) visit(j, k);
  }

  static __device__ __forceinline__ void load_weights(const BlendProblem& p, int token,
                                                      Matrix& weights) {
    for_own_pair(p, [&](int j, int k) { weights[j][k] = p.weights(p.in, token, j)[k]; });
  }

  static __device__ __forceinline__ void load_sources(const BlendProblem& p, int token, int column,
                                                      Row (&rows)[kSources]) {
#pragma unroll
    for (int j = 0; j < kSources; ++j) {
      if (has_source(p, j)) rows[j] = Row::at(p.source<T>(p.in, token, j), column);
    }
  }
};

/// A thread for each few columns of a token.
template <class T, int kWidth, int kStreams, bool kCollapses>
__global__ void __launch_bounds__(kThreads) blend_kernel(const BlendProblem p) {
  using B = Blend<T, kWidth, kStreams, kCollapses>;
  __shared__ typename B::Matrix weights;
  const auto [token, column] = place_of_thread<kThreads, kWidth>(p.streams.hidden);
  const bool is_inside = column < p.streams.hidden;
  ptx::follow_previous_kernel();
  typename B::Row rows[B::kSources];
  B::load_sources(p, token, is_inside ? column : 0, rows);
  B::load_weights(p, token, weights);
  __syncthreads();
#pragma unroll 1
  for (int k = 0; is_inside && k < p.targets; ++k) {
    float sums[kWidth] = {};
#pragma unroll
    for (int j = 0; j < B::kSources; ++j) {
      if (B::has_source(p, j)) rows[j].add_to(sums, weights[j][k]);
    }
    B::Row::of(sums).store(p.target<T>(token, k), column);
  }
}

/// A block for each token, since the weights' gradients are sums over its columns.
template <class T, int kWidth, int kStreams, bool kCollapses>
__global__ void __launch_bounds__(kThreads) blend_backward_kernel(const BlendProblem p) {
  using B = Blend<T, kWidth, kStreams, kCollapses>;
  using Row = typename B::Row;
  __shared__ typename B::Matrix weights;
  __shared__ typename B::Matrix parts[kWarps];
  const int token = gridDim.x - 1 - blockIdx.x;  // the last are the likeliest to be in L2
  const bool wants_dots = p.gradients.comb != nullptr || p.gradients.post != nullptr;
  ptx::follow_previous_kernel();
  B::load_weights(p, token, weights);
  __syncthreads();

  typename B::Matrix dots = {};
#pragma unroll 1
  for (int column = threadIdx.x * kWidth; column < p.streams.hidden; column += kThreads * kWidth) {
    Row rows[B::kSources] = {};
    Row grads[B::kTargets];
    if (wants_dots) B::load_sources(p, token, column, rows);
#pragma unroll
    for (int k = 0; k < B::kTargets; ++k) {
      if (B::has_target(p, k)) grads[k] = Row::at(p.target<T>(token, k), column);
    }
#pragma unroll
    for (int j = 0; j < B::kSources; ++j) {
      if (!B::has_source(p, j)) continue;
      float sums[kWidth] = {};
#pragma unroll
      for (int k = 0; k < B::kTargets; ++k) {
        if (!B::has_target(p, k)) continue;
        dots[j][k] = rows[j].dot(grads[k], dots[j][k]);
        grads[k].add_to(sums, weights[j][k]);
      }
      if (T* to = p.source<T>(p.gradients, token, j)) Row::of(sums).store(to, column);
    }
  }
  if (!wants_dots) return;

#pragma unroll
  for (int i = 0; i < B::kSources * B::kTargets; ++i) {
    const int j = i / B::kTargets;
    const int k = i % B::kTargets;
    if (B::has_source(p, j) && B::has_target(p, k))
      parts[threadIdx.x / 32][j][k] = sum_over_warp(dots[j][k]);
  }
  __syncthreads();
  B::for_own_pair(p, [&](int j, int k) {
    float sum = 0;
    for (const auto& part : parts) sum += part[j][k];
    if (float* to = p.weights(p.gradients, token, j)) to[k] = sum;
  });
}

template <class T, int kWidth, int kStreams, bool kCollapses>
void launch(const BlendProblem& p, const Stream& stream) {
  const int across = p.backward ? 1 : ceil_div(p.streams.hidden, kThreads * kWidth);
  stream.launch(p.backward ? blend_backward_kernel<T, kWidth, kStreams, kCollapses>
                           : blend_kernel<T, kWidth, kStreams, kCollapses>,
                {.x = p.streams.tokens * across, .threads = kThreads}, p);
}

}  // namespace

void blend(const BlendProblem& p, Device device, const Context& context) {
  const bool projects = p.next.fn != nullptr;
  if (projects && expand_and_project(p, device, context)) return;
  const Stream stream(device, context);
  with_layout(p.streams, {p.in.x, p.in.y, p.out, p.gradients.x, p.gradients.y},
              [&]<class T, int kWidth, int kStreams>() {
                if (p.targets == 1) return launch<T, kWidth, kStreams, true>(p, stream);
                launch<T, kWidth, kStreams, false>(p, stream);
              });
  if (projects) project(p.next, device, context);
}

}  // namespace mxfour::cuda
