// A block takes one strip of outputs for one token, and a warp one of that token's slots.
//
// Tokens that share an expert each read it, so nothing has to be sorted or gathered, and the block
// that multiplies by down can sum the slots too. Every warp keeps its own copies in flight.
#include "cuda/experts/bias.cuh"
#include "cuda/experts/decode.cuh"
#include "cuda/experts/direct.h"
#include "cuda/experts/factor.cuh"
#include "cuda/qdq.h"

namespace mxfour::cuda {
namespace {

// A stage has four chunks: the strip's codes, their tiles' scales, and the row's values. Every copy
// into it is 16 bytes for each lane.
constexpr int kStageChunks = 4;
constexpr int kStageColumns = kStageChunks * tiles::kSide;
constexpr int kCopyBytes = 32 * 16;
constexpr int kScalesAt = kStageChunks * kCopyBytes;
constexpr int kRowAt = kScalesAt + kCopyBytes;
constexpr int kStageBytes = kRowAt + kCopyBytes;
constexpr int kFewStages = 2;
constexpr int kManyStages = 6;

// Small enough that an SM holds its share of both kernels at once. Otherwise blocks that start
// early crowd onto the SMs that have room.
constexpr int kRegisters = 96;

/// The start of a block's shared memory, in the order of the token's sum. The warps' rings follow.
struct alignas(128) Terms {
  float outputs[kMaxDirectTopK][16];
  float weights[kMaxDirectTopK];
};

__device__ __forceinline__ Terms& terms_of_block() {
  extern __shared__ Terms terms[];
  return *terms;
}

struct Parameters {
  ForwardProblem problem;
  Rows<Bf16> activations;
  Rows<float> low;
  int chunks;
  int64_t scaling_offset;
};

/// One warp's strip of one expert's matrix, times one row.
///
/// A warp has few others to hide behind, so each instruction in its loop counts. That is why a
/// stage with fewer chunks comes first, as if the matrix began with some that are skipped.
template <int kStages>
class StripProduct {
  static constexpr int kRingBytes = kStages * kStageBytes;

 public:
  __device__ __forceinline__ StripProduct(const Parameters& p, const Matrices& weights, int expert,
                                          const Bf16* row)
      : skipped_(-p.chunks & (kStageChunks - 1)), stages_((p.chunks + skipped_) / kStageChunks) {
    const int lane = ptx::lane_id();
    const uint8_t* matrix = weights.data + expert * weights.stride;
    const uint8_t* first =
        matrix + (int64_t{blockIdx.x / tiles::kStrips} * p.chunks - skipped_) * tiles::kBytes;
    const int column = lane * 8 - skipped_ * tiles::kSide;
    ring_ =
        ptx::uniform(ptx::shared_address(&terms_of_block() + 1) + threadIdx.x / 32 * kRingBytes);
    codes_ = first + strip() * kCopyBytes + lane * 16;
    scales_ = first + lane / 8 * tiles::kBytes + tiles::kCodeBytes + lane % 8 * 16;
    row_ = row + column;
    row_stages_ = ceil_div(static_cast<int>(weights.shape.columns) - column, kStageColumns);
    scaling_ = *reinterpret_cast<const tiles::Scaling*>(matrix + p.scaling_offset);
  }

  /// Asks for the first stages' weights, their part of the row, or both.
  template <bool kWeights, bool kRow>
  __device__ __forceinline__ void start() {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if constexpr (kWeights)
        fetch_weights(stage, ring_ + stage * kStageBytes, stage == 0 ? skipped_ : 0);
      if constexpr (kRow) fetch_row(stage, ring_ + stage * kStageBytes, stage == 0 ? skipped_ : 0);
    }
  }

  __device__ __forceinline__ void run() {
    scaling_.wide != 0 ? sum<true>(sums_) : sum<false>(sums_);
  }

  /// Waits for the kernel that makes `low`, the row through an adapter's first factor.
  __device__ __forceinline__ void add_update(const Factor& factor, int expert, const float* low) {
#pragma unroll 1
    for (int first = 0; first < factor.rank; first += kSlabRanks) {
      const ExpandingFactor own(factor.rank - first, scaling_.gain, [&](int rank, int column) {
        return factor.row(
            expert,
            min(first + rank, factor.rank - 1))[factor_column(factor, blockIdx.x * 16 + column)];
      });
      if (first == 0) ptx::follow_previous_kernel();
      const auto* pairs = reinterpret_cast<const float2*>(low + first) + ptx::lane_id() % 4;
      const float2 early = __ldcg(pairs);
      const float2 late = __ldcg(pairs + 4);
      const SplitPair top = split(early.x, early.y);
      const SplitPair bottom = split(late.x, late.y);
      own.multiply({top.high, bottom.high, top.low, bottom.low}, sums_);
    }
  }

  /// Outputs g and g + 8, in lanes 4g to 4g + 3, as the recipe rounds them.
  __device__ __forceinline__ float2 finish(Recipe recipe, float2 bias) const {
    return {round_bf16(add_bias(sums_[0] * scaling_.gain, bias.x, rounds_before_bias(recipe))),
            round_bf16(add_bias(sums_[2] * scaling_.gain, bias.y, rounds_before_bias(recipe)))};
  }

 private:
  /// A stage in registers. All eight columns of the B operand are the one row.
  struct Operands {
    Decoder<false>::Packed weights[kStageChunks];
    uint32_t row[kStageChunks * 2][4];
  };

  static __device__ __forceinline__ int strip() { return blockIdx.x % tiles::kStrips; }

  __device__ __forceinline__ void fetch_weights(int stage, uint32_t to, int skipped) {
    to += ptx::lane_id() * 16;
    if (stage < stages_) {
#pragma unroll
      for (int i = 0; i < kStageChunks; ++i) {
        if (i >= skipped) ptx::copy_own<false>(to + i * kCopyBytes, codes_ + i * tiles::kBytes, 16);
      }
      if (ptx::lane_id() / 8 >= skipped) ptx::copy_own<false>(to + kScalesAt, scales_, 16);
    }
    codes_ += kStageChunks * tiles::kBytes;
    scales_ += kStageChunks * tiles::kBytes;
  }

  /// Completes the stage's group of copies. Past the row's end it writes zeros.
  __device__ __forceinline__ void fetch_row(int stage, uint32_t to, int skipped) {
    if (ptx::lane_id() / 8 >= skipped)
      ptx::copy_own<true>(to + kRowAt + ptx::lane_id() * 16, row_, stage < row_stages_ ? 16 : 0);
    ptx::close_group();
    row_ += kStageColumns;
  }

  /// Waits for a stage, and refills its place.
  __device__ __forceinline__ Operands take(int stage, uint32_t at) {
    const int lane = ptx::lane_id();
    ptx::wait_for_groups<kStages - 1>();
    __syncwarp();
    Operands taken;
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) {
      ptx::load_matrices<false>(at + i * kCopyBytes + lane * 16, taken.weights[i].words);
      taken.weights[i].scales[0] =
          ptx::load_shared(at + kScalesAt + i * 128 + lane / 4 * 16 + strip() * 4);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStageChunks; ++i)
      ptx::load_matrices<false>(at + kRowAt + i * 64 + lane / 8 * 16, taken.row[i]);
    __syncwarp();
    fetch_weights(stage + kStages, at, 0);
    fetch_row(stage + kStages, at, 0);
    return taken;
  }

  template <bool kWide>
  static __device__ __forceinline__ void multiply(const Operands& operands, int skipped,
                                                  float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) {
      if (i < skipped) continue;
      Fragments a;
      Decoder<false>::decode<kWide>(operands.weights[i], a);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint32_t* b = operands.row[2 * i + step / 2] + step % 2 * 2;
        ptx::mma(sums, a[step], b[0], b[1]);
      }
    }
  }

  template <bool kWide>
  __device__ __forceinline__ void sum(float (&sums)[4]) {
    multiply<kWide>(take(0, ring_), skipped_, sums);
    uint32_t at = ring_;
#pragma unroll 1
    for (int stage = 1; stage < stages_; ++stage) {
      at = at == ring_ + kRingBytes - kStageBytes ? ring_ : at + kStageBytes;
      multiply<kWide>(take(stage, at), 0, sums);
    }
    ptx::wait_for_groups<0>();
  }

  int skipped_;
  int stages_;
  int row_stages_;  // in which this lane has values
  uint32_t ring_;
  const uint8_t* codes_;  // where this lane's next copies come from
  const uint8_t* scales_;
  const Bf16* row_;
  tiles::Scaling scaling_;
  float sums_[4] = {};
};

/// With an adapter, the kernel before is its first factor's, and the routing and the input are two
/// kernels old. So the two run side by side.
template <bool kAdapted>
__global__ void __maxnreg__(kRegisters) gate_up_kernel(const __grid_constant__ Parameters p) {
  const Block& block = p.problem.block;
  const Slots& slots = p.problem.slots;
  const int token = blockIdx.y;
  const int slot = token * slots.top_k + threadIdx.x / 32;
  kAdapted ? ptx::start_next_kernel() : ptx::follow_previous_kernel();
  const int expert = slots.expert(slot);
  if (expert == Slots::kInvalid) *p.problem.status = 1;
  if (!slots.is_local(expert)) return ptx::follow_previous_kernel();

  StripProduct<kFewStages> product(p, block.gate_up, expert, p.problem.x[token]);
  product.start<true, true>();
  const float2 bias =
      load_gated_bias(block.gate_up_bias, block.shape.intermediate, expert, blockIdx.x);
  const float weight = slots.weight(slot);
  product.run();
  if constexpr (kAdapted) product.add_update(block.gate_up_update.b, expert, p.low[slot]);
  const auto [gate, up] = product.finish(block.recipe, bias);
  if (ptx::lane_id() % 4 != 0) return;
  p.activations[slot][blockIdx.x * 8 + ptx::lane_id() / 4] =
      to_bf16(activate(block.recipe, gate, up, block.limit, weight));
}

/// The routing is two kernels old, so the first weights arrive while gate and up still run. With
/// an adapter the activations are as old, and it runs beside the first factor's kernel.
template <bool kAdapted, int kStages>
__global__ void __maxnreg__(kRegisters) down_kernel(const __grid_constant__ Parameters p) {
  Terms& terms = terms_of_block();
  const Block& block = p.problem.block;
  const Slots& slots = p.problem.slots;
  const int token = blockIdx.y;
  const int slot = token * slots.top_k + threadIdx.x / 32;
  const int expert = slots.expert(slot);
  const int rank = slots.rank(slot);

  // Multiply.
  float2 outputs{};
  float weight = Slots::filler(expert);
  if (slots.is_local(expert)) {
    StripProduct<kStages> product(p, block.down, expert, p.activations[slot]);
    product.template start<true, false>();
    const float2 bias = load_plain_bias(block.down_bias, block.shape.hidden, expert, blockIdx.x);
    weight = weighs_activation(block.recipe) ? 1 : slots.weight(slot);
    if constexpr (!kAdapted) ptx::follow_previous_kernel();
    product.template start<false, true>();
    product.run();
    if constexpr (kAdapted) product.add_update(block.down_update.b, expert, p.low[slot]);
    outputs = product.finish(block.recipe, bias);
  } else {
    ptx::follow_previous_kernel();
  }
  if (ptx::lane_id() == 0) terms.weights[rank] = weight;
  if (ptx::lane_id() % 4 == 0) {
    terms.outputs[rank][ptx::lane_id() / 4] = outputs.x;
    terms.outputs[rank][ptx::lane_id() / 4 + 8] = outputs.y;
  }
  __syncthreads();

  // Sum the slots, as combine() does.
  if (threadIdx.x >= 16) return;
  const int column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMaxDirectTopK; ++i) {
    if (i < slots.top_k) sum = fmaf(terms.weights[i], terms.outputs[i][threadIdx.x], sum);
  }
  if (p.problem.addend.data != nullptr) sum += to_float(p.problem.addend[token][column]);
  p.problem.out[token][column] = to_bf16(sum);
}

/// Whether two blocks of down with deep rings fit an SM beside gate and up's, and that many are
/// all. They then fetch more while they wait, and no third can crowd in.
bool has_room_for_deep_rings(const Stream& stream, const Slots& slots, const MatrixShape& down) {
  const int ring_bytes = slots.top_k * (2 * kManyStages + 3 * kFewStages) * kStageBytes;
  return stream.runs_ahead() && ring_bytes <= stream.card().shared_bytes &&
         down.rows / 16 * slots.tokens <= int64_t{2} * stream.card().multiprocessors;
}

}  // namespace

void forward_directly(const Stream& stream, ForwardProblem problem, const DirectScratch& scratch) {
  const Block& block = problem.block;
  const Slots& slots = problem.slots;
  const Rows<const Bf16> activations{scratch.activations.data, scratch.activations.stride};
  const auto launch = [&](void (*kernel)(Parameters), const MatrixShape& shape, Rows<float> low,
                          int stages) {
    const tiles::Grid grid = tiles::grid_of(shape);
    stream.launch(kernel,
                  {.x = shape.rows / 16,
                   .y = slots.tokens,
                   .threads = 32 * slots.top_k,
                   .shared_bytes = int{sizeof(Terms)} + slots.top_k * stages * kStageBytes},
                  Parameters{problem, scratch.activations, low, static_cast<int>(grid.columns),
                             tiles::scaling_offset(grid)});
  };
  const int qdq = qdq_block(block.recipe);
  if (qdq != 0) {
    quantize_rows(stream, {problem.x, scratch.x, slots.tokens, block.shape.hidden, qdq});
    problem.x = {scratch.x.data, scratch.x.stride};
  }
  const bool adapts_gate_up = block.shape.gate_up_rank > 0;
  if (adapts_gate_up)
    shrink_directly(
        stream, {slots, problem.x, slots.top_k, block.gate_up_update, scratch.gate_up_low, false});
  launch(adapts_gate_up ? gate_up_kernel<true> : gate_up_kernel<false>, block.gate_up.shape,
         scratch.gate_up_low, kFewStages);

  if (qdq != 0)
    quantize_rows(stream,
                  {activations, scratch.activations, slots.count(), block.shape.intermediate, qdq});
  const bool adapts_down = block.shape.down_rank > 0;
  if (adapts_down)
    shrink_directly(stream, {slots, activations, 1, block.down_update, scratch.down_low, true});
  const bool is_deep = !adapts_down && has_room_for_deep_rings(stream, slots, block.down.shape);
  launch(is_deep       ? down_kernel<false, kManyStages>
         : adapts_down ? down_kernel<true, kFewStages>
                       : down_kernel<false, kFewStages>,
         block.down.shape, scratch.down_low, is_deep ? kManyStages : kFewStages);
}

}  // namespace mxfour::cuda
