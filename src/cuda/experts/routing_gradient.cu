// A block for each octet, a warp for each of its rows.
#include "cuda/experts/routing_gradient.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/reduce.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = kOctet * 32;

__global__ void __launch_bounds__(kThreads) routing_gradient_kernel(const RoutingGradient p) {
  ptx::follow_previous_kernel();
  const int64_t octet = blockIdx.x;

  // Slots without a row. There are more threads than slots.
  if (const int64_t slot = octet * kThreads + threadIdx.x; slot < p.slots.count()) {
    const int expert = p.slots.expert(slot);
    if (!p.slots.is_local(expert)) p.out[slot] = Slots::filler(expert);
  }

  if (octet >= p.schedule.totals->octets) return;
  const int row = threadIdx.x / 32;
  const int slot = p.schedule.rows[octet * kOctet + row].slot;
  if (slot == Row::kPadding) return;

  float sum = 0;
#pragma unroll 4
  for (int strip = ptx::lane_id(); strip < p.strips; strip += 32) {
    sum += p.partials[(octet * p.strips + strip) * kOctet + row];
  }
  if (p.bias != nullptr) {
    const auto* bias = reinterpret_cast<const float4*>(
        p.bias + int64_t{p.schedule.run_of_octet[octet].expert} * p.hidden);
    const auto* grad = reinterpret_cast<const uint2*>(p.grad_out[slot / p.slots.top_k]);
#pragma unroll 8
    for (int i = ptx::lane_id(); i < p.hidden / 4; i += 32) {
      const uint2 g = grad[i];
      const float4 b = bias[i];
      sum = fmaf(low_bf16(g.x), b.x, fmaf(high_bf16(g.x), b.y, sum));
      sum = fmaf(low_bf16(g.y), b.z, fmaf(high_bf16(g.y), b.w, sum));
    }
  }
  sum = sum_over_warp(sum);
  if (ptx::lane_id() == 0) p.out[slot] = sum;
}

}  // namespace

void routing_gradient(const Stream& stream, const RoutingGradient& parameters) {
  stream.launch(routing_gradient_kernel, {.x = parameters.schedule.max_octets, .threads = kThreads},
                parameters);
}

}  // namespace mxfour::cuda
