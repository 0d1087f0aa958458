// A row's softmax, in the one order that drawing and scoring share: a warp sums each chunk under
// its own largest logit, and a block of kRowThreads folds the chunks.
#pragma once

#include "core/sample_problem.h"
#include "cuda/values.cuh"

namespace mxfour::cuda {

constexpr int kRowThreads = 1024;

/// A warp's share of one chunk. Past the vocabulary it has minus infinity.
struct Logits {
  static constexpr int kOwn = kSampleChunk / 32;

  int first;
  float values[kOwn];

  /// `row` has logit(token).
  template <class Row>
  __device__ __forceinline__ Logits(const Row& row, int vocabulary, int chunk)
      : first(chunk * kSampleChunk + threadIdx.x % 32) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      values[i] = first + 32 * i < vocabulary ? row.logit(first + 32 * i) : -INFINITY;
  }

  __device__ __forceinline__ Logits& edit(const Draw& draw) {
    if (!draw.is_edited()) return *this;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (values[i] != -INFINITY) values[i] = draw.edited(first + 32 * i, values[i]);
    }
    return *this;
  }

  /// Calls visit(token, logit).
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) visit(first + 32 * i, values[i]);
  }

  __device__ __forceinline__ float largest() const {
    float own = -FLT_MAX;
    for_each([&](int, float logit) { own = fmaxf(own, logit); });
    return Warp::max(own);
  }

  __device__ __forceinline__ float total(float largest, float sharpness) const {
    float own = 0;
    for_each([&](int, float logit) { own += expf((logit - largest) * sharpness); });
    return Warp::sum(own);
  }
};

template <class T>
__device__ T max_over_block(T value) {
  __shared__ T parts[kRowThreads / 32];
  parts[threadIdx.x / 32] = Warp::max(value);
  __syncthreads();
  return Warp::max(parts[threadIdx.x % 32]);
}

/// at(chunk) gives its largest logit and its total. A barrier must come between two calls.
template <class At>
__device__ __forceinline__ Softmax fold_chunks(int chunks, float sharpness, const At& at) {
  float largest = -FLT_MAX;
  float total = 0;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kRowThreads)
    largest = fmaxf(largest, at(chunk).x);
  largest = max_over_block(largest);
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kRowThreads)
    total += at(chunk).y * expf((at(chunk).x - largest) * sharpness);
  return {largest, sum_over_block(total), sharpness};
}

}  // namespace mxfour::cuda
