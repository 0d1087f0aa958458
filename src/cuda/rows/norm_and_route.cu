// For a few tokens on Hopper: the norm, the router's product and its choice in one launch, with the
// bits of the three.
//
// A cluster takes a token, and each of its blocks 16 experts, whose weights it has before the token
// comes. Every block normalises the row, and the first one chooses.
#include "core/router.h"
#include "cuda/dense/dense.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/rows/rows.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kStripRows = 16;
constexpr int kMaxStrips = 8;
constexpr int kWidth = 8;
constexpr int kMaxTopK = 32;

struct Parameters : NormAndRouteProblem {
  int segments;
  int segment_length;  // as in DenseParameters
};

/// The normalised row follows, and then the weights' rows, each a little longer than it need be.
struct alignas(128) Shared {
  uint64_t has_weights;
  uint64_t has_logits;
  alignas(16) float parts[kMaxSegments][kStripRows];
  float logits[kMaxStrips * kStripRows];
  float squares[32];
  int32_t ids[kMaxTopK];
};

MXFOUR_INLINE int pitch_of(int columns) { return columns * 2 + 16; }

/// A segment of the strip times the row, which is in all eight columns of the B operand.
__device__ __forceinline__ void multiply(const Parameters& p, uint32_t row, uint32_t weights,
                                         int segment, float (&sums)[4]) {
  const auto start_of = [&](int index) { return (index * p.segment_length >> 8) * kSegmentUnit; };
  const int lane = ptx::lane_id();
  const uint32_t own = weights + lane % 16 * pitch_of(p.norm.columns) + lane / 16 * 16;
  const int end = min(start_of(segment + 1), p.norm.columns);
#pragma unroll 2
  for (int column = start_of(segment); column < end; column += 64) {
    uint32_t a[4][4], b[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::load_matrices<false>(own + column * 2 + i * 32, a[i]);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::load_matrices<false>(row + column * 2 + i * 64 + lane / 8 * 16, b[i]);
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::mma(sums, a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
  }
}

__global__ void __launch_bounds__(kMaxRowThreads)
    norm_and_route_kernel(const __grid_constant__ Parameters p) {
  using Row = Values<Bf16, kWidth>;
  extern __shared__ Shared memory[];
  Shared& shared = *memory;
  auto* row = reinterpret_cast<Bf16*>(memory + 1);
  const int columns = p.norm.columns;
  const uint32_t weights = ptx::shared_address(row) + pitch_of(columns);
  const ptx::Barrier has_weights{ptx::shared_address(&shared.has_weights)};
  const ptx::Barrier has_logits{ptx::shared_address(&shared.has_logits)};
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int strip = blockIdx.x;
  const int64_t first = int64_t{blockIdx.y} * columns;
  const int own = threadIdx.x * kWidth;
  const bool has_own = own < columns;

  // Before the token comes.
  if (warp == 0) {
    if (ptx::is_elected()) {
      has_weights.init(1);
      has_logits.init(1);
      ptx::publish_to_copy_engine();
    }
    __syncwarp();
    ptx::BulkCopier copier(has_weights);
    for (int i = 0; i < kStripRows; ++i)
      copier.copy(weights + i * pitch_of(columns), p.weight + (strip * kStripRows + i) * columns,
                  columns * 2);
    copier.commit();
  }
  const auto gains = has_own ? gains_at<kWidth>(p.norm.gain, own) : Values<float, kWidth>{};
  using Four = Values<Bf16, 4>;
  const Four biases =
      p.bias == nullptr ? Four{} : Four::at(p.bias, strip * kStripRows + threadIdx.x % 4 * 4);
  __syncthreads();
  ptx::arrive_in_cluster();
  ptx::wait_for_cluster();
  ptx::follow_previous_kernel();

  // Normalise.
  auto* x = static_cast<Bf16*>(p.norm.x) + first;
  const Row values =
      has_own ? with_branch(Row::at(x, own),
                            Row::at(static_cast<const Bf16*>(p.norm.branch) + first, own),
                            p.norm.branch_scale)
              : Row{};
  const float factor =
      inverse_rms(sum_over_block(values.dot(values, 0), shared.squares), columns, p.norm.eps);
  if (has_own) {
    const Row normed = normalised(values, factor, p.norm.gain, gains);
    normed.store(row, own);
    if (strip == 0) normed.store(static_cast<Bf16*>(p.norm.out) + first, own);
  }
  __syncthreads();

  // Multiply, and send the logits to the first block.
  if (warp < p.segments) {
    float sums[4] = {};
    has_weights.wait(0);
    multiply(p, ptx::shared_address(row), weights, warp, sums);
    if (ptx::lane_id() % 4 == 0) {
      shared.parts[warp][ptx::lane_id() / 4] = sums[0];
      shared.parts[warp][ptx::lane_id() / 4 + 8] = sums[2];
    }
  }
  __syncthreads();
  if (threadIdx.x < kStripRows / 4) {
    float4 total{};
#pragma unroll
    for (int i = 0; i < kMaxSegments; ++i)
      total +=
          i < p.segments ? reinterpret_cast<const float4*>(shared.parts[i])[threadIdx.x] : float4{};
    const float logits[] = {round_bf16(total.x + biases[0]), round_bf16(total.y + biases[1]),
                            round_bf16(total.z + biases[2]), round_bf16(total.w + biases[3])};
    ptx::send_to_block(ptx::shared_address(shared.logits + strip * kStripRows + threadIdx.x * 4),
                       logits, has_logits, 0, strip == 0);
  }
  if (strip != 0) return;
  __syncwarp();
  if (threadIdx.x == 0) ptx::arrive_expecting(has_logits, (gridDim.x - 1) * kStripRows * 4);
  has_logits.wait(0);
  if (has_own) values.store(x, own);  // which the others have read by now

  // Choose.
  if (warp != 0) return;
  TokenRouter<float, Warp>(p.route, blockIdx.y, {}, shared.logits, shared.ids).run();
  if (threadIdx.x < p.route.top_k)
    p.route.ids[blockIdx.y * p.route.top_k + threadIdx.x] = shared.ids[threadIdx.x];
}

}  // namespace

bool norm_and_route(const NormAndRouteProblem& p, Device device, const Context& context) {
  const Stream stream(device, context);
  const int columns = p.norm.columns;
  const int strips = p.route.experts / kStripRows;
  if (!stream.runs_ahead() || p.route.experts % kStripRows != 0 || strips > kMaxStrips ||
      2 * strips * p.norm.rows > stream.card().multiprocessors || p.route.top_k > kMaxTopK ||
      columns % 64 != 0 || columns > kMaxRowThreads * kWidth ||
      !are_aligned({p.norm.x, p.norm.branch, p.norm.gain.data, p.norm.out, p.weight, p.bias})) {
    return false;
  }
  DenseProblem product{.format = DenseFormat::kBf16, .groups = 1, .columns = columns};
  product.parts[0].weight.rows = p.route.experts;
  const int segments = segments_of(stream.card(), product, 0);
  stream.launch(norm_and_route_kernel,
                {.x = strips,
                 .y = p.norm.rows,
                 .threads = std::max(row_threads(columns, kWidth), 32 * segments),
                 .shared_bytes = int{sizeof(Shared)} + (1 + kStripRows) * pitch_of(columns),
                 .cluster = strips},
                Parameters{p, segments, segment_length(columns, segments)});
  return true;
}

}  // namespace mxfour::cuda
