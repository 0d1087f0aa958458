// The streams' gradient at a mix: the mixes' gradients times fn, and three terms that are rows.
// The same pass over the streams can give the gradient of fn.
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
struct RowTerms {
  using Row = Values<T, kWidth>;

  Row x;
  Row branch;
  Row addend;
  float slope;
  float pre;

  __device__ __forceinline__ Row total(float (&sums)[kWidth]) const {
    x.add_to(sums, slope);
    branch.add_to(sums, pre);
    addend.add_to(sums, 1);
    return Row::of(sums);
  }
};

/// For any shape: a thread for each few columns of a token.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) plain_kernel(const InputGradientProblem p) {
  using Row = Values<T, kWidth>;
  const int hidden = p.streams.hidden;
  const int columns = p.streams.count * hidden;
  const auto [token, column] = place_of_thread<kThreads, kWidth>(columns);
  ptx::follow_previous_kernel();
  if (column >= columns) return;
  const int64_t at = int64_t{token} * columns + column;
  const auto row = [](const void* rows, int64_t at) {
    return rows == nullptr ? Row{} : Row::at(static_cast<const T*>(rows) + at, 0);
  };
  const float* grads = p.grad_mixes + int64_t{token} * (p.mixes + 1);
  const RowTerms<T, kWidth> terms{
      row(p.x, at), row(p.grad_collapsed, int64_t{token} * hidden + column % hidden),
      row(p.addend, at), grads[p.mixes],
      p.pre == nullptr ? 0 : p.pre[token * p.streams.count + column / hidden]};
  float sums[kWidth] = {};
#pragma unroll 4
  for (int m = 0; m < p.mixes; ++m)
    Values<float, kWidth>::at(p.fn + m * columns, column).add_to(sums, grads[m]);
  terms.total(sums).store(static_cast<T*>(p.grad_x) + at, 0);
}

constexpr int kMaxGridRows = 65535;
constexpr int kTileMixes = 24;
constexpr int kTileTokens = 16;

/// Mixes m and m + 1, or zeros from `count` on.
__device__ __forceinline__ float2 load_pair(const float* mixes, int stride, int m, int count) {
  return {m < count ? mixes[m * stride] : 0, m + 1 < count ? mixes[(m + 1) * stride] : 0};
}

/// Everything comes through the ring: an ordinary load would wait behind the copies in flight.
template <class T, int kWidth>
struct TileMemory {
  static constexpr int kStages = 3;  // which fit any card

  /// Padding spreads rows over the banks.
  struct Stage {
    Values<T, kWidth> x[kTileTokens][33];
    Values<T, kWidth> branch[kTileTokens][32];
    Values<T, kWidth> addend[kTileTokens][32];
    float scalars[kTileTokens][40];  // the mixes' gradients, the slope, and pre
  };

  Stage stages[kStages];
  float products[kTileTokens][32 * kWidth + 8];
};

/// A warp's 32 columns of the gradient of fn, transposed: x times the mixes' gradients.
class FnGradient {
 public:
  template <class Stage>
  __device__ __forceinline__ void add(const Stage& stage) {
    const int lane = ptx::lane_id();
    uint32_t a[2][4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int unit = threadIdx.x / 32 * 4 + 2 * j + lane / 8 % 2;
      ptx::load_matrices<true>(ptx::shared_address(&stage.x[lane / 16 * 8 + lane % 8][unit]), a[j]);
    }
#pragma unroll
    for (int i = 0; i < kTileMixes / 8; ++i) {
      const auto* rows = stage.scalars + lane % 4 * 2;
      const int mix = 8 * i + lane / 4;
      const SplitPair early = split(rows[0][mix], rows[1][mix]);
      const SplitPair late = split(rows[8][mix], rows[9][mix]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        ptx::mma(sums_[j][i], a[j], early.low, late.low);
        ptx::mma(sums_[j][i], a[j], early.high, late.high);
      }
    }
  }

  __device__ __forceinline__ void store(const InputGradientProblem& p, int columns) const {
    float* part = p.fn_parts + int64_t{blockIdx.y} * p.mixes * columns;
#pragma unroll
    for (int k = 0; k < 2 * kTileMixes / 8 * 4; ++k) {
      const int column = blockIdx.x * kThreads + threadIdx.x / 32 * 32 + k / 12 * 16 +
                         k / 2 % 2 * 8 + ptx::lane_id() / 4;
      const int mix = k / 4 % 3 * 8 + ptx::lane_id() % 4 * 2 + k % 2;
      if (column < columns && mix < p.mixes)
        part[mix * columns + column] = sums_[k / 12][k / 4 % 3][k % 4];
    }
  }

 private:
  float sums_[2][kTileMixes / 8][4] = {};
};

/// On the tensor cores, with both operands as high and low BF16 parts. A block keeps some columns
/// of fn in registers and walks down the tokens. Each tile of the product passes through shared
/// memory, so that a warp reads and writes along a row.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) tile_kernel(const InputGradientProblem p) {
  using Row = Values<T, kWidth>;
  using Shared = TileMemory<T, kWidth>;
  constexpr int kColumns = 32 * kWidth;
  constexpr int kSteps = kColumns / kWarps / 8;  // of eight columns, for each warp
  constexpr int kRows = kTileTokens / kWarps;
  extern __shared__ uint4 raw[];
  auto& [stages, products] = *reinterpret_cast<Shared*>(raw);
  const int warp = threadIdx.x / 32;
  const int lane = ptx::lane_id();
  const int g = lane / 4;
  const int c = lane % 4;
  const auto [tokens, count, hidden, are_f32] = p.streams;
  const int columns = count * hidden;
  const bool is_inside = blockIdx.x * kColumns + lane * kWidth < columns;
  const int column = min(static_cast<int>(blockIdx.x) * kColumns + lane * kWidth, columns - kWidth);
  const int stream = column / hidden;
  const int stride = gridDim.y * kTileTokens;

  // A warp copies whole tokens. What does not exist arrives as zeros.
  const bool is_pre = lane > kTileMixes;
  const bool has_scalar = is_pre ? p.pre != nullptr && lane <= kTileMixes + count
                                 : lane < p.mixes || lane == kTileMixes;
  const float* scalar =
      has_scalar && is_pre ? p.pre + lane - kTileMixes - 1 : p.grad_mixes + min(lane, p.mixes);
  const auto fetch = [&](int first, typename Shared::Stage& stage) {
#pragma unroll
    for (int r = 0; first < tokens && r < kRows; ++r) {
      const int row = warp * kRows + r;
      const bool exists = first + row < tokens;
      const int64_t token = exists ? first + row : 0;
      const auto copy = [&](Row& to, const void* from, int64_t at) {
        ptx::copy_own<false>(ptx::shared_address(&to),
                             static_cast<const T*>(from == nullptr ? p.x : from) + at,
                             exists && from != nullptr ? 16 : 0);
      };
      copy(stage.x[row][lane], p.x, token * columns + column);
      copy(stage.branch[row][lane], p.grad_collapsed, (token - stream) * hidden + column);
      copy(stage.addend[row][lane], p.addend, token * columns + column);
      ptx::copy_word(ptx::shared_address(&stage.scalars[row][lane]),
                     scalar + token * (is_pre ? count : p.mixes + 1), exists && has_scalar);
    }
    ptx::close_group();
  };
  ptx::follow_previous_kernel();

  const int start = blockIdx.y * kTileTokens;
#pragma unroll 1
  for (int i = 0; i < Shared::kStages - 1; ++i) fetch(start + i * stride, stages[i]);
  SplitPair fn[kSteps][kTileMixes / 8];
#pragma unroll
  for (int j = 0; j < kSteps; ++j) {
    const int at =
        min(static_cast<int>(blockIdx.x) * kColumns + (warp * kSteps + j) * 8 + g, columns - 1);
#pragma unroll
    for (int i = 0; i < kTileMixes / 8; ++i) {
      const float2 pair = load_pair(p.fn + at, columns, 8 * i + 2 * c, p.mixes);
      fn[j][i] = split(pair.x, pair.y);
    }
  }
  FnGradient fn_gradient;

#pragma unroll 1
  for (int first = start, slot = 0; first < tokens; first += stride) {
    ptx::wait_for_groups<Shared::kStages - 2>();
    __syncthreads();
    const auto& stage = stages[slot];
    fetch(first + (Shared::kStages - 1) * stride,
          stages[slot == 0 ? Shared::kStages - 1 : slot - 1]);
    slot = slot + 1 == Shared::kStages ? 0 : slot + 1;

    // Multiply.
    float sums[kSteps][4] = {};
#pragma unroll
    for (int i = 0; i < kTileMixes / 8; ++i) {
      const auto pair_of = [&](int row) {
        const auto pair = Values<float, 2>::at(stage.scalars[row], 8 * i + 2 * c);
        return split(pair[0], pair[1]);
      };
      const SplitPair upper = pair_of(g);
      const SplitPair lower = pair_of(g + 8);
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
      Values<float, 2>{sums[j][0], sums[j][1]}.store(products[g], at);
      Values<float, 2>{sums[j][2], sums[j][3]}.store(products[g + 8], at);
    }
    if (Row::kPaired && p.fn_parts != nullptr) fn_gradient.add(stage);
    __syncthreads();

    // Add the rows.
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = warp * kRows + r;
      const RowTerms<T, kWidth> terms{stage.x[row][lane], stage.branch[row][lane],
                                      stage.addend[row][lane], stage.scalars[row][kTileMixes],
                                      stage.scalars[row][kTileMixes + 1 + stream]};
      auto product = Values<float, kWidth>::at(products[row], lane * kWidth);
      if (first + row < tokens && is_inside)
        terms.total(product.items)
            .store(static_cast<T*>(p.grad_x) + int64_t{first + row} * columns, column);
    }
  }
  if (Row::kPaired && p.fn_parts != nullptr) fn_gradient.store(p, columns);
}

}  // namespace

void input_gradient(const InputGradientProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  const int tokens = p.streams.tokens;
  const int columns = p.streams.count * p.streams.hidden;
  const int walks =
      p.fn_parts != nullptr ? p.parts : std::min<int>(walks_over(tokens), kMaxGridRows);
  with_width(
      p.streams.are_f32, p.streams.hidden, {p.x, p.fn, p.grad_collapsed, p.addend, p.grad_x},
      [&]<class T, int kWidth>() {
        if constexpr (kWidth > 1) {
          if (p.streams.count <= 4) {
            return stream.launch(tile_kernel<T, kWidth>,
                                 {.x = ceil_div(columns, 32 * kWidth),
                                  .y = walks,
                                  .threads = kThreads,
                                  .shared_bytes = sizeof(TileMemory<T, kWidth>)},
                                 p);
          }
        }
        stream.launch(
            plain_kernel<T, kWidth>,
            {.x = int64_t{tokens} * ceil_div(columns, kThreads * kWidth), .threads = kThreads}, p);
      });
}

}  // namespace mxfour::cuda
