// Slots sorted by expert, built on the device.
//
// Each expert's slots become consecutive rows, padded to whole octets and cut into runs of nearly
// equal length. A row's place within its expert varies from call to call, and no result depends on
// it.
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

/// Also sets *status if an id is invalid.
void build_schedule(const Stream& stream, const Slots& slots, int run_octets,
                    const Schedule& schedule, int32_t* status);

}  // namespace mxfour::cuda
