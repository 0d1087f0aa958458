// A counting sort in one thread block: count, scan, place.
#include "cuda/experts/schedule.h"
#include "cuda/ptx/copy.cuh"

namespace mxfour::cuda {
int knob(const char*, int);  // TUNE
namespace {

constexpr int kMaxSharedTallies = 1024;

using Totals = Schedule::Totals;
using Tally = Schedule::Tally;

struct Parameters {
  Slots slots;
  Schedule schedule;
  int run_octets;
  int32_t* status;
  Matrices first;
  int ahead;
};

__device__ Totals totals_of(int rows, int run_octets) {
  const int octets = ceil_div(rows, kOctet);
  return {ceil_div(octets, run_octets), octets};
}

/// The sum of `own` over the lanes up to and including this one.
__device__ Totals scan_warp(Totals own) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int runs = __shfl_up_sync(~0U, own.runs, distance);
    const int octets = __shfl_up_sync(~0U, own.octets, distance);
    if (ptx::lane_id() >= distance) own = {own.runs + runs, own.octets + octets};
  }
  return own;
}

/// One warp gives each expert its first run and octet. Each lane takes a range of experts.
__device__ void scan(const Parameters& p, Tally* tallies) {
  const int share = ceil_div(p.slots.experts, 32);
  const int begin = ptx::lane_id() * share;
  const int end = min(begin + share, p.slots.experts);
  Totals own{};
  for (int expert = begin; expert < end; ++expert) {
    const Totals totals = totals_of(tallies[expert].rows, p.run_octets);
    tallies[expert].before = own;
    own = {own.runs + totals.runs, own.octets + totals.octets};
  }
  const Totals through = scan_warp(own);
  for (int expert = begin; expert < end; ++expert) {
    tallies[expert].before.runs += through.runs - own.runs;
    tallies[expert].before.octets += through.octets - own.octets;
  }
  if (ptx::lane_id() == 31) *p.schedule.totals = through;
}

/// Gives a slot its row. The first row of an octet also writes the run, and the last row the padding.
__device__ void place(const Parameters& p, int slot, float weight, int expert, Tally& tally) {
  const int rank = atomicAdd(&tally.placed, 1);
  Row* rows = p.schedule.rows + int64_t{tally.before.octets} * kOctet;
  rows[rank] = {slot, weight};
  if (rank == tally.rows - 1) {
    for (int row = rank + 1; row % kOctet != 0; ++row) rows[row] = {Row::kPadding, 0};
  }
  if (rank % kOctet != 0) return;
  const Totals totals = totals_of(tally.rows, p.run_octets);
  const int length = ceil_div(totals.octets, totals.runs);
  const int octet = rank / kOctet;
  const int index = octet / length;
  const Run run{expert, tally.before.octets + index * length, min(length, totals.octets - index * length)};
  p.schedule.run_of_octet[tally.before.octets + octet] = run;
  if (octet == index * length) p.schedule.runs[tally.before.runs + index] = run;
}

__global__ void __launch_bounds__(1024) schedule_kernel(const Parameters p) {
  extern __shared__ Tally shared_tallies[];
  ptx::follow_previous_kernel();
  const Slots& slots = p.slots;
  if (blockIdx.x > 0) {  // TUNE
    const tiles::Grid grid{ceil_div(p.first.shape.rows, 64), ceil_div(p.first.shape.columns, 64)};
    const int rows = grid.rows;
    for (int i = blockIdx.x - 1 + threadIdx.x * (gridDim.x - 1); i < slots.count() * rows; i += blockDim.x * (gridDim.x - 1)) {
      const int expert = slots.expert(i / rows);
      if (slots.is_local(expert)) ptx::prefetch(p.first.data + expert * p.first.stride + i % rows * grid.columns * tiles::kBytes, p.ahead);
    }
    return;
  }
  Tally* tallies = slots.experts <= kMaxSharedTallies ? shared_tallies : p.schedule.tallies;

  for (int expert = threadIdx.x; expert < slots.experts; expert += blockDim.x) tallies[expert] = {};
  __syncthreads();

  constexpr int kBatch = 4;  // loads in flight
  const auto for_each_slot = [&](auto visit) {
    for (int first = threadIdx.x; first < slots.count(); first += kBatch * blockDim.x) {
      int experts[kBatch];
      float weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slot = min(first + i * blockDim.x, slots.count() - 1);
        experts[i] = slots.expert(slot);
        weights[i] = slots.weight(slot);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slot = first + i * blockDim.x;
        if (slot < slots.count()) visit(slot, experts[i], weights[i]);
      }
    }
  };

  for_each_slot([&](int, int expert, float) {
    if (slots.is_local(expert)) atomicAdd(&tallies[expert].rows, 1);
    if (expert == Slots::kInvalid) *p.status = 1;
  });
  __syncthreads();

  if (threadIdx.x < 32) scan(p, tallies);
  __syncthreads();

  for_each_slot([&](int slot, int expert, float weight) {
    if (slots.is_local(expert)) place(p, slot, weight, expert, tallies[expert]);
  });
}

}  // namespace

void build_schedule(const Stream& stream, const Slots& slots, int run_octets, const Matrices& first,
                    const Schedule& schedule, int32_t* status) {
  const int threads = std::min(round_up(std::max(slots.count(), slots.experts), 32), 1024);
  const int shared_bytes = std::min(slots.experts, kMaxSharedTallies) * sizeof(Tally);
  const int64_t ahead = std::min<int64_t>(ceil_div(first.shape.columns, 64) * tiles::kBytes, (int64_t{knob("K_PF", 0)} << 20) / (slots.count() * ceil_div(first.shape.rows, 64)) / 128 * 128);
  stream.launch(schedule_kernel, {.x = ahead > 0 && slots.count() <= 32 ? 132 : 1, .threads = threads, .shared_bytes = shared_bytes},
                Parameters{slots, schedule, run_octets, status, first, int(ahead)});
}

}  // namespace mxfour::cuda
