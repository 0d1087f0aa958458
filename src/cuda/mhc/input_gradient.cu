// The streams' gradient at a mix: the mixes' gradients times fn, and three terms that are rows.
#include <algorithm>

#include "cuda/mhc/layout.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

/// A few columns of one token, in all that they need but the product.
template <class T, int kWidth>
class RowTerms {
 public:
  RowTerms() = default;

  __device__ __forceinline__ RowTerms(const InputGradientProblem& p, int token, int stream,
                                      int column)
      : at_(int64_t{token * p.streams.count + stream} * p.streams.hidden + column),
        x_(Row::at(static_cast<const T*>(p.x) + at_, 0)),
        slope_(p.grad_mixes[int64_t{token} * (p.mixes + 1) + p.mixes]) {
    if (p.addend != nullptr) addend_ = Row::at(static_cast<const T*>(p.addend) + at_, 0);
    if (p.pre == nullptr) return;
    branch_ = Row::at(static_cast<const T*>(p.grad_collapsed) + int64_t{token} * p.streams.hidden,
                      column);
    pre_ = p.pre[token * p.streams.count + stream];
  }

  __device__ __forceinline__ void add_and_store(const InputGradientProblem& p,
                                                float (&sums)[kWidth]) const {
    x_.add_to(sums, slope_);
    branch_.add_to(sums, pre_);
    addend_.add_to(sums, 1);
    Row::of(sums).store(static_cast<T*>(p.grad_x) + at_, 0);
  }

 private:
  using Row = Values<T, kWidth>;

  int64_t at_ = 0;
  Row x_{};
  Row branch_{};
  Row addend_{};
  float slope_ = 0;
  float pre_ = 0;
};

/// For any shape: a thread for each few columns of a token.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) plain_kernel(const InputGradientProblem p) {
  const int hidden = p.streams.hidden;
  const int columns = p.streams.count * hidden;
  const auto [token, column] = place_of_thread<kThreads, kWidth>(columns);
  ptx::follow_previous_kernel();
  if (column >= columns) return;
  const RowTerms<T, kWidth> terms(p, token, column / hidden, column % hidden);
  const float* grads = p.grad_mixes + int64_t{token} * (p.mixes + 1);
  float sums[kWidth] = {};
#pragma unroll 4
  for (int m = 0; m < p.mixes; ++m)
    Values<float, kWidth>::at(p.fn + m * columns, column).add_to(sums, grads[m]);
  terms.add_and_store(p, sums);
}

constexpr int kMaxGridRows = 65535;
constexpr int kTileMixes = 24;
constexpr int kTileTokens = 16;
constexpr int kTilesOfBlock = 64;  // which pay for its loading fn

/// Mixes m and m + 1, or zeros from `count` on.
__device__ __forceinline__ float2 load_pair(const float* mixes, int stride, int m, int count) {
  return {m < count ? mixes[m * stride] : 0, m + 1 < count ? mixes[(m + 1) * stride] : 0};
}

/// On the tensor cores, with both operands as high and low BF16 parts. A block keeps some columns
/// of fn in registers and walks down the tokens. Each tile of the product passes through shared
/// memory, so that a warp reads and writes along a row.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) tile_kernel(const InputGradientProblem p) {
  constexpr int kColumns = 32 * kWidth;
  constexpr int kSteps = kColumns / kWarps / 8;  // of eight columns, for each warp
  constexpr int kRows = kTileTokens / kWarps;
  constexpr int kPairs = kTileMixes / 2;
  __shared__ __align__(16) SplitPair grads[2][kTileTokens][kPairs];
  __shared__ __align__(16) float products[2][kTileTokens][kColumns + 8];
  const int warp = threadIdx.x / 32;
  const int g = ptx::lane_id() / 4;
  const int c = ptx::lane_id() % 4;
  const int columns = p.streams.count * p.streams.hidden;
  const int own_column = blockIdx.x * kColumns + ptx::lane_id() * kWidth;
  const int stream = min(own_column, columns - kWidth) / p.streams.hidden;
  const int column = own_column % p.streams.hidden;
  const int last = p.streams.tokens - 1;
  const int stride = gridDim.y * kTileTokens;
  const auto load_grads = [&](int first) {
    const int64_t token = min(first + static_cast<int>(threadIdx.x) / kPairs, last);
    return load_pair(p.grad_mixes + token * (p.mixes + 1), 1, threadIdx.x % kPairs * 2, p.mixes);
  };
  const auto keep_grads = [&](int side, float2 pair) {
    if (threadIdx.x < kTileTokens * kPairs)
      (&grads[side][0][0])[threadIdx.x] = split(pair.x, pair.y);
  };
  ptx::follow_previous_kernel();

  SplitPair fn[kSteps][kPairs / 4];
#pragma unroll
  for (int j = 0; j < kSteps; ++j) {
    const int at =
        min(static_cast<int>(blockIdx.x) * kColumns + (warp * kSteps + j) * 8 + g, columns - 1);
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      const float2 pair = load_pair(p.fn + at, columns, 8 * i + 2 * c, p.mixes);
      fn[j][i] = split(pair.x, pair.y);
    }
  }
  keep_grads(0, load_grads(blockIdx.y * kTileTokens));
  __syncthreads();

#pragma unroll 1
  for (int first = blockIdx.y * kTileTokens, side = 0; first <= last; first += stride, side ^= 1) {
    // Ask for what is wanted after the product.
    const float2 next_grads = load_grads(first + stride);
    RowTerms<T, kWidth> terms[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      terms[r] = RowTerms<T, kWidth>(p, min(first + warp * kRows + r, last), stream, column);

    // Multiply.
    float sums[kSteps][4] = {};
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      const SplitPair upper = grads[side][g][4 * i + c];
      const SplitPair lower = grads[side][g + 8][4 * i + c];
      const uint32_t a[4] = {upper.high, lower.high, upper.low, lower.low};
#pragma unroll
      for (int j = 0; j < kSteps; ++j) {
        ptx::mma(sums[j], a, fn[j][i].low, fn[j][i].low);
        ptx::mma(sums[j], a, fn[j][i].high, fn[j][i].high);
      }
    }
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      const int at = (warp * kSteps + j) * 8 + 2 * c;
      Values<float, 2>{sums[j][0], sums[j][1]}.store(products[side][g], at);
      Values<float, 2>{sums[j][2], sums[j][3]}.store(products[side][g + 8], at);
    }
    keep_grads(side ^ 1, next_grads);
    __syncthreads();

    // Add the rows.
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = warp * kRows + r;
      auto product = Values<float, kWidth>::at(products[side][row], ptx::lane_id() * kWidth);
      if (first + row <= last && own_column < columns) terms[r].add_and_store(p, product.items);
    }
  }
}

}  // namespace

void input_gradient(const InputGradientProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  const int tokens = p.streams.tokens;
  const int columns = p.streams.count * p.streams.hidden;
  with_width(
      p.streams.are_f32, p.streams.hidden, {p.x, p.fn, p.grad_collapsed, p.addend, p.grad_x},
      [&]<class T, int kWidth>() {
        if constexpr (kWidth > 1) {
          if (p.mixes <= kTileMixes) {
            return stream.launch(
                tile_kernel<T, kWidth>,
                {.x = ceil_div(columns, 32 * kWidth),
                 .y = std::min(ceil_div(tokens, kTilesOfBlock * kTileTokens), kMaxGridRows),
                 .threads = kThreads},
                p);
          }
        }
        stream.launch(
            plain_kernel<T, kWidth>,
            {.x = int64_t{tokens} * ceil_div(columns, kThreads * kWidth), .threads = kThreads}, p);
      });
}

}  // namespace mxfour::cuda
