// Activations as the tensor cores read them.
//
// A panel holds the schedule's rows run after run. A run is 8 x 8 matrices of 128 bytes, ordered
// [columns / 8][octets], so any range of its columns is one contiguous copy, `ldmatrix` and `wgmma`
// read it without bank conflicts, and a warp writes one matrix with one store.
#pragma once

#include "cuda/experts/schedule.h"

namespace mxfour::cuda {

struct Panel {
  static constexpr int kMatrixWords = 32;
  static constexpr int kMatrixBytes = 128;

  uint32_t* words;
  int columns;  // a multiple of 64, or of 32 for low-rank rows

  static int64_t size(const Schedule& schedule, int columns) {
    return schedule.max_octets * (columns / 8) * kMatrixWords;
  }

  /// The run's matrices for columns 8 * group and up.
  [[nodiscard]] MXFOUR_INLINE uint32_t* matrices(const Run& run, int group) const {
    return words +
           (int64_t{run.first_octet} * (columns / 8) + int64_t{group} * run.octets) * kMatrixWords;
  }
};

/// The counters from which a call's products draw their work.
struct Queues {
  int first;
  int second;
};

struct Gather {
  Schedule schedule;
  Rows<const Bf16> source;
  int columns;
  int slots_per_row;  // of the source
  int qdq_block;      // or 0
  Panel panel;
  Queues* queues;
  int* finished = nullptr;  // see Relay
};

/// Copies each scheduled row from the source into the panel, and resets the counters.
void gather(const Stream& stream, const Gather& parameters);

}  // namespace mxfour::cuda
