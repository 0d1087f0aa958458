// The attention's kernels. All of them follow the order of core/attention_problem.h.
#pragma once

#include "core/attention_gradient_problem.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {

/// Writes the chunks' keys and values to their pages.
void launch_store(const Stream& stream, const AttentionProblem& problem);

/// Stores and attends for single tokens, drafts and blocks.
void launch_steps(const Stream& stream, const AttentionProblem& problem);

void launch_chunks_sm80(const Stream& stream, const AttentionProblem& problem);
void launch_chunks_sm90(const Stream& stream, const AttentionProblem& problem);

inline void attend(const AttentionProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const bool has_chunks = problem.sizes.chunks > 0;
  if (has_chunks) launch_store(stream, problem);
  if (problem.sizes.steps > 0) launch_steps(stream, problem);
  if (has_chunks) (stream.card().sm90 ? launch_chunks_sm90 : launch_chunks_sm80)(stream, problem);
}

void store_context(const ContextProblem& problem, Device device, const Context& context);

void launch_gradient_tiles(const Stream& stream, const AttentionGradientProblem& problem);
void launch_gradients_sm80(const Stream& stream, const AttentionGradientProblem& problem);
void launch_gradients_sm90(const Stream& stream, const AttentionGradientProblem& problem);

inline void attend_backward(const AttentionGradientProblem& problem, Device device,
                            const Context& context) {
  const Stream stream(device, context);
  launch_gradient_tiles(stream, problem);
  (stream.card().sm90 ? launch_gradients_sm90 : launch_gradients_sm80)(stream, problem);
}

/// Calls visit<size>().
template <class Visit>
void with_head_size(int size, const Visit& visit) {
  if (size == 32) return visit.template operator()<32>();
  if (size == 64) return visit.template operator()<64>();
  visit.template operator()<128>();
}

}  // namespace mxfour::cuda
