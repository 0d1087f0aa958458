// A counting sort: count, scan, place.
//
// Every thread block counts all the slots, which is cheap, and so needs nothing from the others to
// place its own share of them.
#include "cuda/experts/schedule.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/reduce.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBlocks = 64;
constexpr int kMaxSharedExperts = 2048;

using Totals = Schedule::Totals;

struct Parameters {
  Slots slots;
  Schedule schedule;
  int run_octets;
  int share;  // slots a block
  int32_t* status;
};

/// Arrays with an entry for each expert.
struct Tallies {
  int* placed;  // counts the slots before this block's share, then the rows given out
  int* rows;    // counts the other slots, then holds the total
  int* first_run;
  int* first_octet;
};

__device__ Totals totals_of(uint32_t rows, uint32_t run_octets) {
  const uint32_t octets = ceil_div(rows, kOctet);
  return {static_cast<int>(octets <= run_octets ? min(octets, 1) : ceil_div(octets, run_octets)),
          static_cast<int>(octets)};
}

/// Gives each expert its first run and octet, a block's worth of experts at a time.
__device__ void scan(const Parameters& p, const Tallies& tallies) {
  __shared__ Totals warp_totals[32];
  const int warp = threadIdx.x / 32;
  Totals done{};
  for (int first = 0; first < p.slots.experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const bool exists = expert < p.slots.experts;
    const Totals own =
        totals_of(exists ? tallies.rows[expert] += tallies.placed[expert] : 0, p.run_octets);
    const Totals through{scan_over_warp(own.runs), scan_over_warp(own.octets)};
    if (ptx::lane_id() == 31) warp_totals[warp] = through;
    __syncthreads();
    const Totals other = ptx::lane_id() < blockDim.x / 32 ? warp_totals[ptx::lane_id()] : Totals{};
    const auto sum_below = [](int value, int warps) {
      return __reduce_add_sync(~0U, ptx::lane_id() < warps ? value : 0);
    };
    const int first_run = done.runs + sum_below(other.runs, warp) + through.runs - own.runs;
    const int first_octet =
        done.octets + sum_below(other.octets, warp) + through.octets - own.octets;
    if (exists) {
      tallies.first_run[expert] = first_run;
      tallies.first_octet[expert] = first_octet;
    }
    done = {done.runs + sum_below(other.runs, 32), done.octets + sum_below(other.octets, 32)};
    __syncthreads();
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.schedule.totals = done;
}

/// Gives a slot its row. The first row of an octet also writes the run, and the last row the
/// padding.
__device__ void place(const Parameters& p, const Tallies& tallies, int slot, int expert,
                      float weight) {
  const uint32_t rank = atomicAdd(&tallies.placed[expert], 1);
  const int first_octet = tallies.first_octet[expert];
  Row* rows = p.schedule.rows + int64_t{first_octet} * kOctet;
  rows[rank] = {slot, weight};
  if (rank == tallies.rows[expert] - 1) {
#pragma unroll 1
    for (uint32_t row = rank + 1; row % kOctet != 0; ++row) rows[row] = {Row::kPadding, 0};
  }
  if (rank % kOctet != 0) return;
  const Totals totals = totals_of(tallies.rows[expert], p.run_octets);
  const int octet = rank / kOctet;
  const int length = totals.runs == 1 ? totals.octets : ceil_div(totals.octets, totals.runs);
  const int index = totals.runs == 1 ? 0 : octet / length;
  const Run run{expert, first_octet + index * length, min(length, totals.octets - index * length)};
  p.schedule.run_of_octet[first_octet + octet] = run;
  if (octet == index * length) p.schedule.runs[tallies.first_run[expert] + index] = run;
}

template <bool kShared>
__global__ void __launch_bounds__(kMaxThreads) schedule_kernel(const Parameters p) {
  extern __shared__ int shared_tallies[];
  const Slots& slots = p.slots;
  const int experts = slots.experts;
  int* memory = kShared ? shared_tallies : p.schedule.tallies;
  const Tallies tallies{memory, memory + experts, memory + 2 * experts, memory + 3 * experts};
  if constexpr (!kShared) ptx::follow_previous_kernel();
  for (int i = threadIdx.x; i < 2 * experts; i += blockDim.x) memory[i] = 0;
  __syncthreads();
  if constexpr (kShared) ptx::follow_previous_kernel();

  const int begin = blockIdx.x * p.share;
  const int end = min(begin + p.share, slots.count());
  float weight =
      slots.weight(min(begin + threadIdx.x, slots.count() - 1));  // wanted only after the scan

  constexpr int kBatch = 8;  // loads in flight
  for (int first = threadIdx.x; first < slots.count(); first += kBatch * blockDim.x) {
    int batch[kBatch];
    slots.load_experts(first, blockDim.x, batch);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * blockDim.x;
      if (slot >= slots.count()) break;
      if (slots.is_local(batch[i])) {
        atomicAdd((slot < begin ? tallies.placed : tallies.rows) + batch[i], 1);
      }
      if (batch[i] == Slots::kInvalid) *p.status = 1;
    }
  }
  __syncthreads();

  scan(p, tallies);

  for (int slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
    const int expert = slots.expert(slot);
    if (slots.is_local(expert)) place(p, tallies, slot, expert, weight);
    if (slot + blockDim.x < end) weight = slots.weight(slot + blockDim.x);
  }
}

}  // namespace

void build_schedule(const Stream& stream, const Slots& slots, int run_octets,
                    const Schedule& schedule, int32_t* status) {
  const bool shared = slots.experts <= kMaxSharedExperts;
  const int threads = std::min(round_up(std::max(slots.count(), slots.experts), 32), kMaxThreads);
  const int blocks = shared ? std::min(ceil_div(slots.count(), threads), kMaxBlocks) : 1;
  const int shared_bytes = shared ? slots.experts * Schedule::kTallies * sizeof(int) : 0;
  stream.launch(shared ? schedule_kernel<true> : schedule_kernel<false>,
                {.x = blocks, .threads = threads, .shared_bytes = shared_bytes},
                Parameters{slots, schedule, run_octets, ceil_div(slots.count(), blocks), status});
}

}  // namespace mxfour::cuda
