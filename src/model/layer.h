// The one kind of layer, in both directions.
#pragma once

#include "core/model_problems.h"
#include "core/row_problems.h"
#include "model/buffers.h"

namespace mxfour::model {

/// What a backward pass has beside its forward pass's arguments.
struct Backward {
  Keep keep;
  Tensor grad_out;
  LayerGradients gradients;
  GradientBuffers buffers;
  AttentionBackwardSizes attention;
  Tensor attention_words;
  OutsideGradients outside;
};

/// One layer in one pass.
class Layer {
 public:
  Layer(const Model& model, int index, const BatchSizes& sizes, const Pass& pass,
        const Buffers& buffers, const Context& context);

  /// Leaves its second branch for the next norm to add, and first adds that of the layer before if
  /// it `follows` one.
  void forward(bool follows) const;

  /// In place of a next norm.
  void add_branch(const Tensor& out) const;

  /// For a batch with one adapter.
  void backward(const Backward& back) const;

 private:
  using Range = BatchSizes::Range;

  void norm(const Tensor& x, const Tensor& gain, bool adds = false) const;
  void project(Site site, const Tensor& x, const Tensor& out) const;
  void project_adapted(const Linear& linear, const DenseLora& lora, const Tensor& x,
                       const Tensor& low, const Tensor& out) const;
  void attend() const;
  void norm_and_route() const;
  [[nodiscard]] bool try_norm_and_route(const NormProblem& norm, const Linear& router) const;
  void run_experts() const;
  void add(const Tensor* x, const Tensor& branch, float scale, const Tensor& out) const;

  void recompute(Keep keep) const;
  [[nodiscard]] Tensor scaled(const Tensor& grad, const Backward& back) const;
  void experts_backward(const Tensor& grad, const Backward& back) const;
  [[nodiscard]] std::optional<Tensor> route_backward(const Backward& back) const;
  void norm_backward(const Tensor& x, const Tensor& gain, const std::optional<Tensor>& more,
                     const Tensor& residual, const Tensor& grad_x) const;
  [[nodiscard]] std::optional<Tensor> project_backward(Site site, const Tensor& x,
                                                       const Tensor& grad, const Tensor& grad_x,
                                                       const Backward& back) const;
  void multiply_back(const Tensor& grad, const Tensor& matrix, const Tensor& out) const;

  [[nodiscard]] NormProblem norm_of(const Tensor& x, const Tensor& gain, const Tensor& out) const;
  [[nodiscard]] Attention attention() const;
  [[nodiscard]] Tensor by_heads(const Tensor& rows) const;
  [[nodiscard]] Routing routing(int first, int count) const;
  [[nodiscard]] const Linear& linear_at(Site site) const;
  [[nodiscard]] std::optional<DenseLora> lora_of(const Range& range, Site site) const;

  const Architecture* architecture_;
  const LayerWeights* weights_;
  int index_;
  const BatchSizes* sizes_;
  const Pass* pass_;
  const Buffers* buffers_;
  const Context* context_;
};

inline LayerKind kind_of(const Architecture& architecture, int layer) {
  return architecture.windowed[layer] ? kWindowed : kFull;
}

inline Norm norm_with(const Architecture& architecture, const Tensor& gain) {
  return {gain, architecture.eps, architecture.norms_round_first, architecture.branch_scale};
}

/// Has a look-up write each token's turns as well.
void ask_for_turns(LookUpProblem& problem, const Architecture& architecture, const Tensor& words,
                   const Tensor& turns);

}  // namespace mxfour::model
