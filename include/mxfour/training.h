// The model's forward and backward passes over whole texts, a layer at a time.
//
// A layer's result has the bits that Model::forward() gives it. Gradients repeat from run to run,
// and do not depend on what is kept. Between two layers the caller may stop, move an input to the
// host, or use an adapter's gradient.
#pragma once

#include "mxfour/model.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

/// What a layer's backward pass is given. It computes the rest again, as far as it reads that.
enum class Keep {
  kInput,
  kAttention,  ///< The input and the attention's result, which costs most in a long text
  kAll,
};

/// From BF16 `grad_out` [T, H] to BF16 `grad_x` [T, H] and FP32 `grad_weights` [T, k], for experts
/// that the model lacks.
using OutsideGradients =
    std::function<void(const Tensor& x, const Routing& routing, const Tensor& grad_out,
                       const Tensor& grad_x, const Tensor& grad_weights)>;

/// One layer's arguments, which are the same in both directions.
struct LayerPass {
  int layer = 0;
  LayerAdapter adapter{};
  Keep keep = Keep::kAll;
  Tensor words{};  ///< int32: Training::words()
  Tensor turns{};  ///< From Training::begin()
  Tensor x{};      ///< BF16 [T, streams * H]. The first layer's is the scaled embeddings in each.
  Tensor kept{};   ///< uint8 [kept_bytes()], 128-byte aligned on a GPU
  OutsideExperts outside{};
  OutsideGradients outside_gradients{};
};

/// FP32, for a DenseLora of P parts. Each part's B has its own rows and columns of `b`.
struct DenseLoraGradients {
  Tensor a;  ///< [P rank, K]
  Tensor b;  ///< [P rank, N]
};

/// FP32, for a Connection of M mixes.
struct ConnectionGradients {
  Tensor fn;
  Tensor terms;  ///< [T, M + scales]: each token's share of the gradients of base and scale
};

/// Where a backward pass writes. Those left empty are not computed.
struct LayerGradients {
  Tensor x;
  BySite<std::optional<DenseLoraGradients>> dense{};
  std::optional<Lora> gate_up{};
  std::optional<Lora> down{};
  std::array<std::optional<ConnectionGradients>, 2> connections{};
};

/// For texts of given lengths, laid end to end. It never allocates device memory or synchronises.
class Training {
 public:
  /// Only layers that route by token need the `tokens`.
  Training(std::shared_ptr<const Model> model, std::span<const int> lengths,
           std::span<const int32_t> tokens = {});

  /// For the caller to copy to the device.
  [[nodiscard]] const std::vector<int32_t>& words() const { return plan_.words; }

  /// These read a pass's layer, adapter and keep.
  [[nodiscard]] int64_t kept_bytes(const LayerPass& pass) const;
  [[nodiscard]] int64_t workspace_bytes(const LayerPass& pass, bool backward) const;

  /// Fills BF16 `turns` [T, turn_columns()].
  [[nodiscard]] int64_t turn_columns() const;
  void begin(const Tensor& words, const Tensor& turns, const Context& context) const;

  /// `out` is the next layer's `x`.
  void forward(const LayerPass& pass, const Tensor& out, const Context& context) const;

  /// A dense adapter needs its `spread_b` here.
  void backward(const LayerPass& pass, const Tensor& grad_out, const LayerGradients& gradients,
                const Context& context) const;

  /// From the last layer's result to BF16 `hidden` [T, H], and back.
  [[nodiscard]] int64_t finish_workspace_bytes(bool backward) const;
  void finish(const Tensor& x, const Tensor& hidden, const Context& context) const;
  void finish_backward(const Tensor& x, const Tensor& grad_hidden, const Tensor& grad_x,
                       const std::optional<ConnectionGradients>& connection,
                       const Context& context) const;

 private:
  struct Setup;
  struct Ending;

  std::shared_ptr<const Model> model_;
  std::vector<int> lengths_;
  BatchPlan plan_;
  ByKind<AttentionBackwardSizes> attention_{};
  ByKind<std::array<int64_t, 2>> attention_words_{};  // where each plan begins, and its size
};

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
