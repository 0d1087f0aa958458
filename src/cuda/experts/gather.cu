// A warp moves 128 columns of one octet. Lane 4g + c takes row g and every fourth 16 bytes of it.
#include "cuda/experts/panel.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/qdq.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpColumns = 128;
constexpr int kParts = kWarpColumns / 32;

__device__ void quantize(uint4 (&parts)[kParts], int block) {
  uint32_t largest[kParts];
  uint32_t overall = 0;
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    largest[i] = largest_of(parts[i]);
    overall = max(overall, largest[i]);
  }
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    parts[i] = apply(QdqScale(largest_across(block == 32 ? largest[i] : overall, 4)), parts[i]);
  }
}

__global__ void __launch_bounds__(kWarps * 32) gather_kernel(const Gather p) {
  ptx::follow_previous_kernel();
  const int octet = blockIdx.x;
  if (octet == 0 && blockIdx.y == 0 && threadIdx.x == 0) *p.queues = {};
  if (p.finished != nullptr && blockIdx.y == 0 && threadIdx.x == 0) p.finished[octet] = 0;

  // Loaded together to save a round trip; past the last octet they are stale and go unused.
  const int g = ptx::lane_id() / 4;
  const int octets = __ldcg(&p.schedule.totals->octets);
  const Run run = load_run(p.schedule.run_of_octet + octet);
  const int slot = __ldcg(&p.schedule.rows[octet * kOctet + g].slot);
  if (octet >= octets) return;

  const int first =
      (blockIdx.y * kWarps + threadIdx.x / 32) * kWarpColumns + ptx::lane_id() % 4 * 8;
  const Bf16* source = p.source[slot / p.slots_per_row];
  uint4 parts[kParts];
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    const int column = first + i * 32;
    const bool is_real = slot != Row::kPadding && column < p.columns;
    parts[i] = is_real ? *reinterpret_cast<const uint4*>(source + column) : uint4{};
  }
  if (p.qdq_block != 0) quantize(parts, p.qdq_block);
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    const int column = first + i * 32;
    if (column >= p.panel.columns) break;
    auto* rows = reinterpret_cast<uint4*>(p.panel.matrices(run, column / 8));
    rows[(octet - run.first_octet) * kOctet + g] = parts[i];
  }
}

}  // namespace

void gather(const Stream& stream, const Gather& parameters) {
  const int slices = ceil_div(parameters.panel.columns, kWarps * kWarpColumns);
  stream.launch(gather_kernel,
                {.x = parameters.schedule.max_octets, .y = slices, .threads = kWarps * 32},
                parameters);
}

}  // namespace mxfour::cuda
