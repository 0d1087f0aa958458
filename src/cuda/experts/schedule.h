// Slots sorted by expert, built on the device.
//
// Each expert's slots become consecutive rows, padded to whole octets and cut into runs of one
// length, but for a shorter last one. A row's place within its expert varies from call to call.
// Only sums over rows depend on it, and order_rows() settles it for them.
#pragma once

#include <algorithm>

#include "core/arena.h"
#include "core/problem.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {

struct alignas(16) Run {
  int expert;
  int first_octet;
  int octets;
};

#ifdef __CUDACC__
/// In one load, and never from a line that an earlier call left in L1.
__device__ __forceinline__ Run load_run(const Run* run) {
  const int4 words = __ldcg(reinterpret_cast<const int4*>(run));
  return {words.x, words.y, words.z};
}
#endif

struct alignas(8) Row {
  static constexpr int kPadding = -1;

  int slot;
  float weight;
};

struct Schedule {
  struct Totals {
    int runs;
    int octets;
  };

  /// How many ints the schedule kernel keeps for each expert.
  static constexpr int kTallies = 4;

  Totals* totals;
  Run* runs;
  Run* run_of_octet;
  Row* rows;
  int* tallies;  // used when there are too many experts for shared memory
  int64_t max_octets;

  Schedule(Arena& arena, int64_t slots, int experts)
      : max_octets(cuda::max_octets(slots, experts)) {
    totals = arena.take<Totals>(1);
    runs = arena.take<Run>(max_octets);
    run_of_octet = arena.take<Run>(max_octets);
    rows = arena.take<Row>(max_octets * kOctet);
    tallies = arena.take<int>(int64_t{kTallies} * experts);
  }
};

#ifdef __CUDACC__
/// The index of the first run whose expert is not below `expert`. A whole warp searches together.
__device__ __forceinline__ int find_first_run(const Schedule& schedule, int expert) {
  int first = 0;
  for (int count = __ldcg(&schedule.totals->runs); count > 0;) {
    const int step = ceil_div(count, 32);
    const int probe = (static_cast<int>(threadIdx.x) % 32 + 1) * step - 1;
    const bool below = probe < count && __ldcg(&schedule.runs[first + probe].expert) < expert;
    const int skipped = __popc(__ballot_sync(~0U, below)) * step;
    first += skipped;
    count = min(step - 1, count - skipped);
  }
  return first;
}

struct ExpertRows {
  int expert;
  int first_octet;
  int octets;
  int run_octets;  // at least 1

  /// Past the last run, one without octets.
  [[nodiscard]] __device__ Run run(int index) const {
    const int skipped = index * run_octets;
    return {expert, first_octet + skipped, min(run_octets, octets - skipped)};
  }
};

/// Called by a whole warp.
__device__ __forceinline__ ExpertRows find_rows(const Schedule& schedule, int expert) {
  const int first = find_first_run(schedule, expert);
  const int end = find_first_run(schedule, expert + 1);
  if (first == end) return {expert, 0, 0, 1};
  const Run head = load_run(schedule.runs + first);
  const Run tail = load_run(schedule.runs + end - 1);
  return {expert, head.first_octet, tail.first_octet + tail.octets - head.first_octet, head.octets};
}
#endif

/// Also sets *status if an id is invalid.
void build_schedule(const Stream& stream, const Slots& slots, int run_octets,
                    const Schedule& schedule, int32_t* status);

/// Puts each expert's rows in the order of their slots.
void order_rows(const Stream& stream, const Slots& slots, const Schedule& schedule);

}  // namespace mxfour::cuda
