#include "cuda/experts/combine.h"
#include "cuda/ptx/barrier.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;  // columns a thread

template <class T>
struct alignas(16) Vector {
  T values[kWidth];
};

struct Term {
  int slot;  // negative if there is nothing to load
  float weight;
};

template <class Part>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Combine<Part> p) {
  extern __shared__ Term terms[];
  const Slots& slots = p.slots;
  const int token = blockIdx.x;
  for (int i = threadIdx.x; i < slots.top_k; i += kThreads) {
    const int slot = token * slots.top_k + i;
    const int expert = slots.expert(slot);
    terms[slots.rank(slot)] = slots.is_local(expert)
                                  ? Term{slot, p.weighted ? slots.weight(slot) : 1}
                                  : Term{-1, Slots::filler(expert)};
  }
  __syncthreads();
  ptx::follow_previous_kernel();

  const int column = (blockIdx.y * kThreads + threadIdx.x) * kWidth;
  if (column >= p.columns) return;
  constexpr int kBatch = 4;  // loads in flight
  float sums[kWidth] = {};
  for (int first = 0; first < slots.top_k; first += kBatch) {
    Vector<Part> parts[kBatch] = {};
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Term term = first + i < slots.top_k ? terms[first + i] : Term{-1, 0};
      weights[i] = term.weight;
      if (term.slot >= 0) {
        parts[i] = *reinterpret_cast<const Vector<Part>*>(p.parts[term.slot] + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        sums[j] = fmaf(weights[i], to_float(parts[i].values[j]), sums[j]);
      }
    }
  }
  *reinterpret_cast<uint4*>(p.out[token] + column) = {
      pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3]), pack_bf16(sums[4], sums[5]),
      pack_bf16(sums[6], sums[7])};
}

__global__ void __launch_bounds__(kThreads) fill_slots_kernel(const FillSlots p) {
  ptx::follow_previous_kernel();
  const int expert = p.slots.expert(blockIdx.x);
  if (p.slots.is_local(expert)) return;
  for (int column = threadIdx.x; column < p.columns; column += kThreads) {
    p.out[blockIdx.x][column] = Slots::filler(expert);
  }
}

}  // namespace

template <class Part>
void combine(const Stream& stream, const Combine<Part>& parameters) {
  stream.launch(combine_kernel<Part>,
                {.x = parameters.slots.tokens,
                 .y = ceil_div(parameters.columns, kThreads * kWidth),
                 .threads = kThreads,
                 .shared_bytes = parameters.slots.top_k * static_cast<int>(sizeof(Term))},
                parameters);
}

template void combine(const Stream&, const Combine<Bf16>&);
template void combine(const Stream&, const Combine<float>&);

void fill_slots(const Stream& stream, const FillSlots& parameters) {
  stream.launch(fill_slots_kernel, {.x = parameters.slots.count(), .threads = kThreads},
                parameters);
}

}  // namespace mxfour::cuda
