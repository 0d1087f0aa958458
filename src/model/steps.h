// What both kinds of layer are made of, in both directions: adapted projections, and experts.
#pragma once

#include "model/buffers.h"
#include "ops/arguments.h"

namespace mxfour::model {

/// What a backward pass has beside its forward pass's arguments.
struct Backward {
  Keep keep;
  Tensor grad_out;
  LayerGradients gradients;
  GradientBuffers buffers;
  AttentionPlans attention;
  Tensor attention_words;
  OutsideGradients outside;
};

/// One layer in one pass. The context has been resolved.
struct Place {
  const Model& model;
  int index;
  const BatchSizes& sizes;
  const Pass& pass;
  const Buffers& buffers;
  const Context& context;
};

class Steps : protected Place {
 public:
  explicit Steps(const Place& place)
      : Place(place), architecture(model.architecture()), weights(model.weights().layers[index]) {}

 protected:
  void project(Site site, const Tensor& x, const Tensor& out) const;

  /// Returns an adapter's part of the input's gradient. Its factors count as their nearest BF16.
  [[nodiscard]] std::optional<Tensor> project_backward(Site site, const Tensor& x,
                                                       const Tensor& grad, const Tensor& grad_x,
                                                       const Backward& back) const;

  /// From `normed` to `branch`.
  void run_experts(const std::optional<Tensor>& addend = {}) const;
  void experts_backward(const Tensor& grad, const Tensor& grad_x, const Backward& back) const;

  /// Returns the router's part of its input's gradient.
  [[nodiscard]] std::optional<Tensor> route_backward(const Backward& back) const;
  [[nodiscard]] RouteProblem route_problem() const;
  [[nodiscard]] Tensor logits() const;

  /// Of `x`, if the pass wants the streams that enter this layer.
  void tap(int entered) const;
  void run(const Tasks& tasks) const;

  /// out = x + scale * branch, where x may be null.
  void add(const Tensor* x, const Tensor& branch, float scale, const Tensor& out) const;
  void add_to(const Tensor& total, const std::optional<Tensor>& more) const;

  /// This layer's part of the cache, uint8 [pages, bytes], and of the words.
  [[nodiscard]] Tensor pages(LayerKind kind) const;
  [[nodiscard]] Tensor attention_words(LayerKind kind) const;

  const Architecture& architecture;
  const LayerWeights& weights;

 private:
  using Range = BatchSizes::Range;

  void project_adapted(Site site, const DenseLora& lora, const Tensor& x, const Tensor& low,
                       const Tensor& out) const;
  [[nodiscard]] std::optional<DenseLora> lora_of(const Range& range, Site site) const;
  [[nodiscard]] Routing routing(int first, int count) const;
};

/// Runs one of the backend's kernels that no op stands for.
template <class Problem>
void launch(Launcher<Problem> Backend::*kernel, const std::type_identity_t<Problem>& problem,
            Device device, const Context& context) {
  (Arguments("model", device).backend().*kernel)(problem, device, context);
}

/// out = x W^T + bias
void multiply(const Linear& linear, const Tensor& x, const Tensor& out, const Context& context,
              DenseOptions options = {});

/// out = grad W
void multiply_back(const Tensor& grad, const Linear& linear, const Tensor& out,
                   const Context& context);

NormProblem norm_of(const Architecture& architecture, const Tensor& x, const Tensor& gain,
                    const Tensor& out);

/// out[i] = scale * table[indices[i]], as often as that fits
LookUpProblem look_up(const Tensor& table, const int32_t* indices, float scale, const Tensor& out);

template <class T = const Bf16>
Rows<T> rows_in(const Tensor& tensor) {
  return {tensor.as<T>(), tensor.strides[0]};
}

inline LayerKind kind_of(const Architecture& architecture, int layer) {
  return architecture.windowed[layer] ? kWindowed : kFull;
}

}  // namespace mxfour::model
