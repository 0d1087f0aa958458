#include "cuda/experts/combine.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;  // columns a thread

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
    Values<Part, kWidth> parts[kBatch] = {};
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Term term = first + i < slots.top_k ? terms[first + i] : Term{-1, 0};
      weights[i] = term.weight;
      if (term.slot >= 0) parts[i] = Values<Part, kWidth>::at(p.parts[term.slot], column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) parts[i].add_to(sums, weights[i]);
  }
  if (p.addend.data != nullptr) Values<Bf16, kWidth>::at(p.addend[token], column).add_to(sums, 1);
  Values<Bf16, kWidth>::of(sums).store(p.out[token], column);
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
