// The streams times fn, and their squares; if asked, while an expansion makes those streams.
//
// A token's values count as four quarters, which for four streams are the streams. A block takes
// one slice of each quarter for many tokens, so its part of fn stays in registers: as the A
// operand, with high BF16 parts in the first eight rows and low ones below. Eight tokens are the B
// operand.
#include <algorithm>

#include "cuda/mhc/layout.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kSlice = 32 * kWarps;  // columns
constexpr int kTokens = 8;
constexpr int kMixes = 24;  // the most of one block
constexpr int kTokensOfLongKernel = 1024;

enum class Source { kLoose, kAligned, kExpansion };

__host__ __device__ int quarter_of(int columns) { return round_up(ceil_div(columns, 4), 8); }

struct Parameters {
  ProjectProblem problem;
  BlendOperands from;  // of an expansion
  bool runs_ahead = false;
  int own_mixes = kMixes;
};

template <class T, Source kSource>
struct Memory {
  static constexpr int kRows = kSource == Source::kExpansion ? 5 : 4;

  struct Stage {
    Values<T, 8> rows[kRows][kTokens][32];
    float4 weights[kTokens][kRows];  // from each source to the four targets
  };

  /// Where a token keeps its eight values with this index. Odd ones are shifted to other banks.
  static __device__ __forceinline__ int place(int token, int index) {
    return index ^ token % 2 * 4;
  }

  static constexpr int kStages =
      85000 / sizeof(Stage);  // which leaves room for `parts` on any card

  Stage stages[kStages];
  float parts[2][kWarps][kTokens][kMixes + 4];  // the first spare column has the squares
};

/// The first `count` of eight values at any alignment, and then zeros.
template <class T>
__device__ __forceinline__ Values<T, 8> load_loose(const T* from, int count) {
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = i < count ? to_float(from[i]) : 0;
  return Values<T, 8>::of(values);
}

template <class T, Source kSource>
__global__ void __launch_bounds__(kThreads, 1) project_kernel(const Parameters parameters) {
  using Row = Values<T, 8>;
  using Shared = Memory<T, kSource>;
  constexpr bool kExpands = kSource == Source::kExpansion;
  extern __shared__ uint4 raw[];
  Shared& memory = *reinterpret_cast<Shared*>(raw);
  const auto& [p, from, runs_ahead, own_mixes] = parameters;
  const int warp = threadIdx.x / 32;
  const int g = ptx::lane_id() / 4;
  const int c = ptx::lane_id() % 4;
  const int columns = p.streams.count * p.streams.hidden;
  const int quarter = quarter_of(columns);
  const int column = blockIdx.x * kSlice + warp * 32 + c * 8;
  const int first_mix = blockIdx.z * own_mixes;
  const int end_mix = min(first_mix + own_mixes, p.mixes);
  const int tiles = ceil_div(p.streams.tokens, kTokens);
  const auto count_in = [&](int q, int at) {
    return at < quarter ? columns - q * quarter - at : 0;
  };
  const auto fn_at = [&](int i, int q) {
    const int mix = first_mix + 8 * i + g;
    return mix < end_mix && count_in(q, column) > 0 ? p.fn + mix * columns + q * quarter + column
                                                    : nullptr;
  };

  // Start the first tiles on their way. A warp copies one token, which makes whole cache lines.
  // What does not exist arrives as zeros, so that the loop below has no branch.
  const int lane = ptx::lane_id();
  const int copied = blockIdx.x * kSlice + lane * 8;
  const int stride = gridDim.y * kTokens;
  int next = blockIdx.y * kTokens + warp;
  const T* x = static_cast<const T*>(kExpands ? from.x : p.x) + int64_t{next} * columns + copied;
  const auto fetch = [&](typename Shared::Stage& stage) {
    const bool exists = next < p.streams.tokens;
    Row* own = &stage.rows[0][warp][Shared::place(warp, lane)];
#pragma unroll
    for (int q = 0; q < Shared::kRows; ++q) {
      const int count = exists ? count_in(q % 4, copied) : 0;
      const T* source = q < 4 ? x + q * quarter
                              : static_cast<const T*>(from.y) + int64_t{next} * quarter + copied;
      if constexpr (kSource == Source::kLoose) {
        stage.rows[q][warp][Shared::place(warp, lane)] = load_loose(source, count);
      } else {
#pragma unroll
        for (int at = 0; at < sizeof(Row); at += 16)
          ptx::copy_own<false>(ptx::shared_address(own) + q * sizeof stage.rows[0] + at,
                               source + at / sizeof(T), count > 0 ? 16 : 0);
      }
    }
    if (kExpands && exists && lane < 5) {
      const float* weights = lane < 4 ? from.comb + (next * 4 + lane) * 4 : from.post + next * 4;
      ptx::copy_own<false>(ptx::shared_address(&stage.weights[warp][lane]), weights, 16);
    }
    ptx::close_group();
    next += stride;
    x += int64_t{stride} * columns;
  };
#pragma unroll
  for (int i = 0; i < 12; ++i) {
    if (const float* fn = fn_at(i / 4, i % 4); fn != nullptr && c == 0) ptx::prefetch_line(fn);
  }
  const auto begin = [&] {
    ptx::follow_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < Shared::kStages - 1; ++i) fetch(memory.stages[i]);
  };
  if (!runs_ahead) begin();

  // Split fn.
  uint32_t a[3][4][2][4];
#pragma unroll
  for (int i = 0; i < 12; ++i) {
    const float* fn = fn_at(i / 4, i % 4);
    Values<float, 8> values{};
    if (fn != nullptr) {
      values =
          kSource == Source::kLoose ? load_loose(fn, count_in(i % 4, column)) : values.at(fn, 0);
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const SplitPair parts = split(values[2 * pair], values[2 * pair + 1]);
      a[i / 4][i % 4][pair / 2][pair % 2 * 2] = parts.high;
      a[i / 4][i % 4][pair / 2][pair % 2 * 2 + 1] = parts.low;
    }
  }
  if (runs_ahead) begin();

  // A warp adds up one token's parts, and a lane one mix's or the squares'.
  const bool adds = lane < kMixes ? first_mix + lane < end_mix : lane == kMixes && first_mix == 0;
  const int width = p.slices * (p.mixes + 1);
  int added = blockIdx.y * kTokens + warp - stride;
  float* total = p.sums + int64_t{added} * width + blockIdx.x * (p.mixes + 1) +
                 (lane < kMixes ? first_mix + lane : p.mixes);
  const auto add_up = [&](int step) {
    float sum = 0;
#pragma unroll
    for (const auto& part : memory.parts[step & 1]) sum += part[warp][min(lane, kMixes)];
    if (adds && added >= 0 && added < p.streams.tokens) *total = sum;
    added += stride;
    total += stride * width;
  };

  // Past the last token a tile may hold stale values, which stay within their own column of the
  // sums.
  int step = 0;
  for (int tile = blockIdx.y, slot = 0; tile < tiles; ++step, tile += gridDim.y) {
    ptx::wait_for_groups<Shared::kStages - 2>();
    __syncthreads();
    const auto& stage = memory.stages[slot];
    const int64_t token = int64_t{tile} * kTokens + g;
    Row rows[Shared::kRows];
    Values<float, 4> weights[Shared::kRows];
#pragma unroll
    for (int q = 0; q < Shared::kRows; ++q) {
      rows[q] = stage.rows[q][g][Shared::place(g, warp * 4 + c)];
      if (kExpands) weights[q] = Values<float, 4>::at(&stage.weights[g][q].x, 0);
    }
    fetch(memory.stages[slot == 0 ? Shared::kStages - 1 : slot - 1]);
    slot = slot + 1 == Shared::kStages ? 0 : slot + 1;
    add_up(step - 1);

    float sums[3][4] = {};
    float squares = 0;
    float products[4] = {};  // of the tokens with each other
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      Row row = rows[q];
      if constexpr (kExpands) {
        float blended[8] = {};
#pragma unroll
        for (int j = 0; j < Shared::kRows; ++j) rows[j].add_to(blended, weights[j][q]);
        row = Row::of(blended);
        if (token < p.streams.tokens && column < quarter)
          row.store(static_cast<T*>(const_cast<void*>(p.x)) + token * columns,
                    q * quarter + column);
      }
      if constexpr (Row::kPaired) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t own[] = {row.items[i], 0, row.items[i + 1], 0};
          ptx::mma(products, own, own[0], own[2]);
        }
      } else {
        squares += row.dot(row, 0);
      }
#pragma unroll
      for (int k = 0; k < 6; ++k) {
        const auto& fragment = a[k % 3][q][k / 3];
        if constexpr (Row::kPaired) {
          ptx::mma(sums[k % 3], fragment, row.items[k / 3 * 2], row.items[k / 3 * 2 + 1]);
        } else {
          const SplitPair first = split(row[k / 3 * 4], row[k / 3 * 4 + 1]);
          const SplitPair second = split(row[k / 3 * 4 + 2], row[k / 3 * 4 + 3]);
          ptx::mma(sums[k % 3], fragment, first.high, second.high);
          ptx::mma(sums[k % 3], fragment, first.low, second.low);
        }
      }
    }
    auto& part = memory.parts[step & 1][warp];
#pragma unroll
    for (int i = 0; i < 6; ++i)
      part[2 * c + i % 2][i / 2 * 8 + g] = sums[i / 2][i % 2] + sums[i / 2][i % 2 + 2];
    if constexpr (Row::kPaired) {
      if (c == g / 2) part[g][kMixes] = g % 2 == 0 ? products[0] : products[1];
    } else {
      squares += __shfl_xor_sync(~0U, squares, 1);
      part[g][kMixes] = squares + __shfl_xor_sync(~0U, squares, 2);
    }
  }
  __syncthreads();
  add_up(step - 1);
}

template <Source kSource>
void launch(Parameters parameters, const Stream& stream) {
  parameters.runs_ahead = stream.runs_ahead();
  const ProjectProblem& p = parameters.problem;
  // With one tile of tokens, loading fn is all that takes time, so more blocks share it.
  if (kSource == Source::kAligned && p.streams.tokens <= kTokens) parameters.own_mixes = 8;
  const int layers = ceil_div(p.mixes, parameters.own_mixes);
  const int groups = std::clamp(stream.card().multiprocessors / (p.slices * layers), 1,
                                ceil_div(p.streams.tokens, kTokens));
  with_type(p.streams.are_f32, [&]<class T>(T) {
    stream.launch(project_kernel<T, kSource>,
                  {.x = p.slices,
                   .y = groups,
                   .z = layers,
                   .threads = kThreads,
                   .shared_bytes = sizeof(Memory<T, kSource>),
                   .is_long = p.streams.tokens >= kTokensOfLongKernel},
                  parameters);
  });
}

bool is_aligned(const ProjectProblem& p) {
  return p.streams.count * p.streams.hidden % 8 == 0 && are_aligned({p.x, p.fn});
}

}  // namespace

int slices(int columns) { return ceil_div(quarter_of(columns), kSlice); }

void project(const ProjectProblem& problem, Device device, const Context& context) {
  (is_aligned(problem) ? launch<Source::kAligned> : launch<Source::kLoose>)({problem, {}},
                                                                            {device, context});
}

bool expand_and_project(const BlendProblem& p, Device device, const Context& context) {
  const bool fits = p.streams.count == 4 && p.streams.hidden % 8 == 0 && p.in.y != nullptr &&
                    is_aligned(p.next) && are_aligned({p.in.x, p.in.y, p.in.comb, p.in.post});
  if (fits) launch<Source::kExpansion>({p.next, p.in}, {device, context});
  return fits;
}

}  // namespace mxfour::cuda
