// The gates, the sublayer's input, and the gates' gradients.
#include "cuda/mhc/layout.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/qdq.cuh"
#include "cuda/qdq.h"

namespace mxfour::cuda {
namespace {

constexpr int kGateTokens = 32;

/// Settings whose scale and base are in shared memory after the next barrier. Read where they are
/// used, they would cost a second trip to memory.
__device__ __forceinline__ GateSettings staged_settings(const MixProblem& p) {
  __shared__ float room[3 + kMostMixes];
  const int scales = p.post == nullptr ? 1 : 3;
  for (int i = threadIdx.x; i < 3 + p.count(); i += blockDim.x)
    ptx::copy_word(ptx::shared_address(room + i),
                   i < 3 ? p.settings.scale + i % scales : p.settings.base + i - 3);
  ptx::close_group();
  GateSettings staged = p.settings;
  staged.scale = room;
  staged.base = room + 3;
  return staged;
}

/// A thread for each token's iterations, which are a long chain of small steps.
template <int kStreams>
__device__ __forceinline__ void open_gates(const MixProblem& p, int64_t first) {
  const GateSettings settings = staged_settings(p);
  __shared__ float totals[kGateTokens * (kMostMixes + 1)];
  const int width = p.count() + 1;
  const int tokens = min(kGateTokens, static_cast<int>(p.streams.tokens - first));
  for (int i = threadIdx.x; i < tokens * width; i += blockDim.x)
    p.mixes[first * width + i] = totals[i] = p.total(first + i / width, i % width);
  ptx::wait_for_groups<0>();
  __syncthreads();
  if (threadIdx.x < tokens)
    p.open<kStreams>(settings, first + threadIdx.x, totals + threadIdx.x * width);
}

/// For rows that are whole warps' worth of values.
__device__ __forceinline__ void normalise_and_quantise(const MixProblem& p, int64_t token,
                                                       float squares) {
  const int64_t first = token * p.streams.hidden;
  const float factor = inverse_rms(sum_over_block(squares), p.streams.hidden, p.settings.norm_eps);
  for_own_columns<8>(p.streams.hidden, [&](int column) {
    const auto row =
        normalised(Values<Bf16, 8>::at(static_cast<Bf16*>(p.collapsed) + first, column), factor,
                   {p.gain}, gains_at<8>({p.gain}, column));
    row.store(static_cast<Bf16*>(p.normed) + first, column);
    const uint4 values{row.items[0], row.items[1], row.items[2], row.items[3]};
    const QdqScale scale(largest_across(largest_of(values), p.qdq_block / 8));
    *reinterpret_cast<uint4*>(p.quantised + first + column) = apply(scale, values);
  });
}

/// Works out `pre` for itself, so that it need not wait for the block with its token's gates.
template <class T, int kWidth, int kStreams>
__device__ __forceinline__ void collapse(const MixProblem& p, int64_t token) {
  using Row = Values<T, kWidth>;
  constexpr int kMost = kStreams > 0 ? kStreams : MhcSite::kMaxStreams;
  __shared__ float totals[kMost + 1];
  const int n = kStreams > 0 ? kStreams : p.streams.count;
  const int hidden = p.streams.hidden;
  const T* x = static_cast<const T*>(p.x) + token * n * hidden;
  T* sum = static_cast<T*>(p.collapsed) + token * hidden;

  Row rows[kMost] = {};
  const auto fetch = [&](int column) {
#pragma unroll
    for (int j = 0; j < kMost; ++j) {
      if (j < n && column < hidden) rows[j] = Row::at(x + j * hidden, column);
    }
  };
  fetch(threadIdx.x * kWidth);
  const int stream = min(ptx::lane_id(), n - 1);
  float own;
  if (p.given_pre != nullptr) {
    own = p.given_pre[token * n + stream];
  } else {
    const GateSettings settings = staged_settings(p);
    if (threadIdx.x <= n)
      totals[threadIdx.x] = p.total(token, threadIdx.x < n ? stream : p.count());
    ptx::wait_for_groups<0>();
    __syncthreads();
    own = Gates<kStreams>(settings, n, totals, totals[n]).pre(stream);
  }
  float pre[kMost];
#pragma unroll
  for (int j = 0; j < kMost; ++j) pre[j] = __shfl_sync(~0U, own, j);

  float squares = 0;
  for_own_columns<kWidth>(hidden, [&](int column) {
    float sums[kWidth] = {};
#pragma unroll
    for (int j = 0; j < kMost; ++j) {
      if (j < n) rows[j].add_to(sums, pre[j]);
    }
    fetch(column + blockDim.x * kWidth);
    const Row rounded = Row::of(sums);
    rounded.store(sum, column);
    squares = rounded.dot(rounded, squares);
  });
  if constexpr (std::is_same_v<Row, Values<Bf16, 8>>) {
    if (p.quantised != nullptr) return normalise_and_quantise(p, token, squares);
  }
  if (p.gain != nullptr) {
    normalise<T, kWidth>(sum, hidden, squares, {p.gain}, p.settings.norm_eps,
                         static_cast<T*>(p.normed) + token * hidden);
  }
}

/// The first blocks open the gates. The others collapse a token each, starting from the last, which
/// the projection has left in L2.
template <class T, int kWidth, int kStreams>
__global__ void __launch_bounds__(kMaxRowThreads, kStreams > 0 ? 3 : 1)
    mix_kernel(const MixProblem p) {
  if (threadIdx.x < 2) ptx::prefetch_line(threadIdx.x == 0 ? p.settings.scale : p.settings.base);
  if (p.gain != nullptr && blockIdx.x + 1 == gridDim.x && threadIdx.x * 32 < p.streams.hidden)
    ptx::prefetch_line(p.gain + threadIdx.x * 32);
  ptx::follow_previous_kernel();
  if (blockIdx.x < ceil_div(p.streams.tokens, kGateTokens)) {
    open_gates<kStreams>(p, blockIdx.x * kGateTokens);
  } else {
    collapse<T, kWidth, kStreams>(p, gridDim.x - 1 - blockIdx.x);
  }
}

constexpr int kBackwardThreads = 16;  // whose records fit any card

/// An odd number of floats, which spreads the threads over the banks.
__host__ __device__ int record_size(const MixProblem& p) {
  return 2 * p.settings.iterations * p.streams.count + 1;
}

template <int kStreams>
__global__ void mix_backward_kernel(const MixProblem p) {
  extern __shared__ float records[];
  ptx::follow_previous_kernel();
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token < p.streams.tokens)
    p.differentiate<kStreams>(token, records + threadIdx.x * record_size(p));
}

}  // namespace

void mix(const MixProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  const int tokens = p.streams.tokens;
  if (p.grad_mixes != nullptr) {
    return stream.launch(p.streams.count == 4 ? mix_backward_kernel<4> : mix_backward_kernel<0>,
                         {.x = ceil_div(tokens, kBackwardThreads),
                          .threads = kBackwardThreads,
                          .shared_bytes = kBackwardThreads * record_size(p) * 4},
                         p);
  }
  if (const int hidden = p.streams.hidden;
      p.quantised != nullptr && (hidden % 256 != 0 || !are_aligned({p.x, p.collapsed, p.gain}))) {
    MixProblem alone = p;
    alone.quantised = nullptr;
    mix(alone, device, context);
    return quantize_rows(stream, {{static_cast<Bf16*>(p.normed), hidden},
                                  {p.quantised, hidden},
                                  tokens,
                                  hidden,
                                  p.qdq_block});
  }
  const int blocks = ceil_div(tokens, kGateTokens) + (p.collapsed == nullptr ? 0 : tokens);
  with_layout(p.streams, {p.x, p.collapsed, p.gain, p.normed},
              [&]<class T, int kWidth, int kStreams>() {
                stream.launch(mix_kernel<T, kWidth, kStreams>,
                              {.x = blocks, .threads = row_threads(p.streams.hidden, kWidth)}, p);
              });
}

}  // namespace mxfour::cuda
