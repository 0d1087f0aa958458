// The layer of every family but DeepSeek-V4, in both directions.
#pragma once

#include "model/steps.h"

namespace mxfour::model {

class Layer : Steps {
 public:
  using Steps::Steps;

  /// Leaves its second branch for what comes next to add, and first adds that of the layer before
  /// if it `follows` one.
  void forward(bool follows) const;

  /// In place of a next layer: to the stream, or to its last norm.
  void add_branch(const Tensor& out) const;
  void finish(const Tensor& out) const;

  /// For a batch with one adapter.
  void backward(const Backward& back) const;

 private:
  void norm(const Tensor& x, const Tensor& gain, bool adds = false) const;
  void attend() const;
  void run_mlp(const Mlp& mlp) const;
  void norm_and_route() const;
  [[nodiscard]] bool try_norm_and_route(const NormProblem& norm, const Linear& router) const;

  void recompute(Keep keep) const;
  [[nodiscard]] Tensor scaled(const Tensor& grad, const Backward& back) const;
  void norm_backward(const Tensor& x, const Tensor& gain, const std::optional<Tensor>& more,
                     const Tensor& residual, const Tensor& grad_x) const;

  [[nodiscard]] Attention attention() const;
  [[nodiscard]] Tensor by_heads(const Tensor& rows) const;
};

inline Norm norm_with(const Architecture& architecture, const Tensor& gain) {
  return {gain, architecture.eps, architecture.norms_round_first, architecture.branch_scale};
}

/// Has a look-up write each token's turns as well.
void ask_for_turns(LookUpProblem& problem, const Architecture& architecture,
                   const int32_t* positions, const Tensor& turns);

}  // namespace mxfour::model
