// A block scores one row of logits, and reads it again for its figures and its gradient.
#include "cuda/sampling/sample.h"
#include "cuda/sampling/sums.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWidth = 4;
constexpr int kLoads = 2;

struct Row {
  float* logits;
  float scale;

  [[nodiscard]] __device__ __forceinline__ float logit(int token) const {
    return logits[token] * scale;
  }
};

/// Calls visit(token, probability, log-probability), whose results take the logits' place if the
/// sweep `writes`. They are half as wide, so they land on logits that have been read.
template <class Visit>
__device__ __forceinline__ void sweep(const ScoreProblem& p, Row row, const Softmax& softmax,
                                      bool writes, const Visit& visit) {
  const float log_total = logf(softmax.total);
  for (int first = 0; first < p.vocabulary; first += kLoads * kRowThreads * kWidth) {
    const auto column = [&](int load) -> int {
      return first + (load * kRowThreads + threadIdx.x) * kWidth;
    };
    Values<float, kWidth> logits[kLoads] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (column(load) < p.vocabulary) logits[load] = logits[0].at(row.logits, column(load));
    }
    Values<Bf16, kWidth> slopes[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      float own[kWidth] = {};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float log_prob = softmax.exponent(logits[load][i] * row.scale) - log_total;
        if (column(load) + i < p.vocabulary)
          own[i] = visit(column(load) + i, __expf(log_prob), log_prob);
      }
      slopes[load] = slopes[0].of(own);
    }
    if (!writes) continue;
    __syncthreads();
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (column(load) < p.vocabulary)
        slopes[load].store(reinterpret_cast<Bf16*>(row.logits), column(load));
    }
  }
}

/// Two blocks share an SM, on the cards that have the threads for it.
__global__ void __maxnreg__(32) score_kernel(const __grid_constant__ ScoreProblem p) {
  extern __shared__ float2 summaries[];
  const Row row{p.logits + blockIdx.x * p.stride, p.scale};
  const int chunks = ceil_div(p.vocabulary, kSampleChunk);
  ptx::follow_previous_kernel();
  const int target = p.target(blockIdx.x);
  const float target_logit = target < 0 ? quiet_nan() : row.logit(target);
  for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += kRowThreads / 32) {
    const Logits logits(row, p.vocabulary, chunk);
    const float largest = logits.largest();
    summaries[chunk] = {largest, logits.total(largest, p.sharpness)};
  }
  __syncthreads();
  const Softmax softmax =
      fold_chunks(chunks, p.sharpness, [](int chunk) { return summaries[chunk]; });
  const float log_prob = softmax.log_prob(target_logit);
  if (threadIdx.x == 0) p.log_probs[blockIdx.x] = log_prob;
  if (!p.has_slopes && p.figures == nullptr) return;

  FigureSums sums;
  const float own_slope = slope_of_target(log_prob);
  sweep(p, row, softmax, p.has_slopes && !p.of_entropy, [&](int token, float chance, float log) {
    sums.add(chance, log);
    return token == target ? own_slope : -chance;
  });
  for (float* sum : {&sums.surprise, &sums.log_probs, &sums.squares}) {
    __syncthreads();
    *sum = sum_over_block(*sum);
  }
  if (threadIdx.x == 0 && p.figures != nullptr)
    p.figures[blockIdx.x] = sums.figures(softmax, p.vocabulary, target_logit);
  if (!p.of_entropy) return;
  sweep(p, row, softmax, true,
        [&](int, float chance, float log) { return slope_of_entropy(chance, log, sums.surprise); });
}

}  // namespace

void score(const ScoreProblem& p, Device device, const Context& context) {
  Stream(device, context)
      .launch(score_kernel,
              {.x = p.rows,
               .threads = kRowThreads,
               .shared_bytes = 8 * ceil_div(p.vocabulary, kSampleChunk)},
              p);
}

}  // namespace mxfour::cuda
