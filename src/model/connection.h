// One of DeepSeek-V4's hyper-connections, in both directions.
#pragma once

#include "core/arena.h"
#include "mxfour/mhc.h"
#include "mxfour/training.h"

namespace mxfour::model {

/// What the connections of a pass take turns with.
struct ConnectionBuffers {
  struct Gates {
    Tensor mixes;
    Tensor pre;
    Tensor post;
    Tensor comb;
  };

  Gates gates;

  // Only a backward pass has these.
  Tensor sum;  // before the norm
  Gates grads;
  Tensor grad_sum;
  Tensor passed;  // the streams' gradient through `comb`
  Tensor terms;
  Tensor transposed;  // the mixes' gradients
  int64_t scratch_bytes = 0;

  ConnectionBuffers() = default;
  ConnectionBuffers(Arena& arena, const Model& model, int64_t tokens, bool is_backward);

  /// Of a connection's `sums`.
  static int64_t sum_columns(const Model& model);
};

/// Where an opening writes, beside its gates.
struct Opening {
  Tensor normed;
  // NOLINTBEGIN(readability-redundant-member-init)
  std::optional<Tensor> quantised{};
  std::optional<Tensor> sum{};
  std::optional<Tensor> own_pre{};  // in V4.1, for the next connection
  std::optional<Tensor> given_pre{};
  // NOLINTEND(readability-redundant-member-init)
};

/// A sublayer reads the norm of a sum of the `streams` [T, n H], and its result joins them all.
/// The last connection only reads.
class Connector {
 public:
  Connector(const Model& model, const Connection& weights, const Tensor& gain,
            const Tensor& streams, const Tensor& sums, const ConnectionBuffers& buffers,
            const Context& context);

  /// Fills `sums`, or has the connection before this one do that as it makes the streams.
  void project() const;
  void follow(const Connector& before, const Tensor& result) const;

  /// Then this writes the gates, which last until the next connection opens.
  void open(const Opening& opening) const;
  void close(const Tensor& result, const Tensor& out) const;

  /// These two follow open(). `more` is added to `grad_normed`.
  void close_backward(const Tensor& result, const Tensor& grad_out,
                      const Tensor& grad_result) const;
  void open_backward(const Tensor& grad_normed, const std::optional<Tensor>& more,
                     const Tensor& grad_streams,
                     const std::optional<ConnectionGradients>& wanted) const;

 private:
  [[nodiscard]] bool is_last() const { return weights_->scale.size() == 1; }
  [[nodiscard]] Tensor by_streams(const Tensor& rows) const;
  [[nodiscard]] Tensor narrowed(const Tensor& rows, int64_t more) const;
  [[nodiscard]] MhcProjection projection() const;
  [[nodiscard]] MhcSite site() const;
  [[nodiscard]] MhcGates gates_in(const ConnectionBuffers::Gates& gates) const;
  [[nodiscard]] MhcBlend blend(const Tensor& result) const;

  const Model* model_;
  const Connection* weights_;
  Tensor gain_;
  Tensor streams_;
  Tensor sums_;
  const ConnectionBuffers* buffers_;
  const Context* context_;
};

}  // namespace mxfour::model
