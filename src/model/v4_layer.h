// DeepSeek-V4's layer, in both directions. Its public members are those of model/layer.h.
#pragma once

#include "model/steps.h"

namespace mxfour::model {

class V4Layer : Steps {
 public:
  explicit V4Layer(const Place& place)
      : Steps(place), v4_(architecture.v4.value()), own_(weights.v4.value()), b_(buffers.v4) {}

  void forward(bool follows) const;
  void add_branch(const Tensor& out) const;
  void finish(const Tensor& out) const;
  void backward(const Backward& back) const;

 private:
  enum Sublayer { kAttention, kExperts };

  [[nodiscard]] bool is_v41() const { return v4_.attention.is_v41; }
  [[nodiscard]] Connector connector(Sublayer sublayer) const;
  void open(Sublayer sublayer) const;
  void attend(bool has_heads) const;
  void route_and_share() const;

  [[nodiscard]] std::optional<Tensor> attention_backward(const Backward& back) const;
  void shared_backward(const Backward& back) const;

  [[nodiscard]] const Tensor& quantised() const;
  void quantise(const Tensor& x) const;
  [[nodiscard]] BeforeFp8 before_fp8(const Tensor& x, const Tensor& out) const;
  [[nodiscard]] SparseAttention attention() const;
  [[nodiscard]] SparseRows rows() const;
  [[nodiscard]] Tensor keys_of(const Tensor& qkv) const;

  const V4Architecture& v4_;
  const V4Weights& own_;
  const V4Buffers& b_;
};

}  // namespace mxfour::model
