// A block for each expert. Each warp counts the expert's slots in its own share of the routing
// table, and then places them after those of the warps before it.
#include "cuda/experts/schedule.h"
#include "cuda/ptx/copy.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = 32;

struct Parameters {
  Slots slots;
  Schedule schedule;
};

__global__ void __launch_bounds__(kWarps * 32) order_rows_kernel(const Parameters p) {
  __shared__ int counts[kWarps];
  ptx::follow_previous_kernel();
  const int expert = blockIdx.x;
  const ExpertRows own = find_rows(p.schedule, expert);
  if (own.octets == 0) return;

  const int warp = threadIdx.x / 32;
  const int lane = ptx::lane_id();
  const int share = ceil_div(p.slots.count(), kWarps);
  const int end = min((warp + 1) * share, p.slots.count());
  const auto for_each_ballot = [&](auto visit) {
    constexpr int kBatch = 8;  // loads in flight
    for (int first = warp * share; first < end; first += kBatch * 32) {
      int experts[kBatch];
      p.slots.load_experts(first + lane, 32, experts);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slot = first + i * 32 + lane;
        visit(slot, __ballot_sync(~0U, slot < end && experts[i] == expert));
      }
    }
  };

  int count = 0;
  for_each_ballot([&](int, uint32_t ballot) { count += __popc(ballot); });
  if (lane == 0) counts[warp] = count;
  __syncthreads();

  Row* rows = p.schedule.rows + int64_t{own.first_octet} * kOctet +
              __reduce_add_sync(~0U, lane < warp ? counts[lane] : 0);
  for_each_ballot([&](int slot, uint32_t ballot) {
    if ((ballot >> lane & 1) != 0) {
      rows[__popc(ballot & ((1U << lane) - 1))] = {slot, p.slots.weight(slot)};
    }
    rows += __popc(ballot);
  });
}

}  // namespace

void order_rows(const Stream& stream, const Slots& slots, const Schedule& schedule) {
  stream.launch(order_rows_kernel, {.x = slots.experts, .threads = kWarps * 32},
                Parameters{slots, schedule});
}

}  // namespace mxfour::cuda
