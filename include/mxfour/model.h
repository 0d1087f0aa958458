// A decoder-only transformer with packed experts, over tensors that the caller owns.
//
// gpt-oss, Qwen3-MoE, Mixtral, Granite MoE and Llama are one kind of layer with other settings, and
// DeepSeek-V4 is a second. A token's result has the same bits in any batch, however its sequence is
// cut into chunks.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "mxfour/attention.h"
#include "mxfour/dense.h"
#include "mxfour/experts.h"
#include "mxfour/rows.h"
#include "mxfour/sparse.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

/// What DeepSeek-V4 adds. All its layers have a window.
struct V4Architecture {
  /// If that is V4.1's, a sublayer reads the streams by the gates of the one before it, so there is
  /// no last connection, and the heads are quantised as well.
  SparseShape attention{};
  int qdq_block = 128;                          ///< For the inputs of the FP8 projections, or 0
  std::vector<int> ratios{};                    ///< For each layer
  std::vector<float> compressed_frequencies{};  ///< Of the layers that have a ratio
  int streams = 4;
  int iterations = 20;  ///< Sinkhorn's
  float gate_eps = 1e-6F;
  float route_scale = 1;
  float limit = 10;  ///< Of the shared expert
};

/// What a model's tensors do not show. describe() in loading.h reads it from a config.
struct Architecture {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int context = 0;               ///< The most positions
  int window = 0;                ///< Of the layers that have one
  std::vector<bool> windowed{};  ///< For each layer
  float eps = 1e-6F;
  bool norms_round_first = false;

  std::vector<float> frequencies{};  ///< Of the rotation: head_size / 2, or V4's kTurnedPairs
  float amplitude = 1;

  int top_k = 1;
  Scoring scoring = Scoring::kSoftmax;
  bool wide_routing = false;  ///< The experts' weights stay FP32.

  float embedding_scale = 1;
  float attention_scale = 0;
  float branch_scale = 1;
  float logit_scale = 1;

  std::optional<V4Architecture> v4{};
};

/// BF16 [N, K] and [N], contiguous. With `scales` [N', K'] the weight is FP8, as in DenseWeight.
struct Linear {
  Tensor weight;
  std::optional<Tensor> bias{};
  std::optional<Tensor> scales{};
  int block = 0;
};

/// A hyper-connection's FP32 parameters, as in mxfour/mhc.h.
struct Connection {
  Tensor fn;
  Tensor scale;
  Tensor base;
};

/// What a layer of DeepSeek-V4 adds.
struct V4Weights {
  std::array<Connection, 2> connections;  ///< Around the attention, and around the experts
  Linear query;                           ///< From the normed low-rank queries to the heads
  DenseWeight narrow;                     ///< From each group of heads to its inputs of `out`
  std::optional<Linear> compressing{};    ///< To SparseRows::projected
  std::optional<Compressor> compressor{};
  std::optional<Compressor> indexer{};
  std::optional<Linear> index_query{};

  std::optional<Tensor> router_bias{};  ///< FP32 [E]
  std::optional<Tensor> choices{};      ///< int64 [V, k]: each token's experts, if they are fixed
  Linear shared_up;                     ///< The gate's rows, and then up's
  Linear shared_down;
};

/// A drafter's gated MLP, which is not packed.
struct Mlp {
  Linear up;  ///< The gate's rows, and then up's
  Linear down;
};

/// Gains and sinks are BF16, and FP32 in DeepSeek-V4.
struct LayerWeights {
  Tensor attention_gain;
  Linear qkv;  ///< The three projections' rows in turn, or V4's low-rank queries' and its key's
  std::optional<Tensor> query_gain{};
  std::optional<Tensor> key_gain{};
  std::optional<Tensor> sinks{};
  Linear out;
  Tensor experts_gain;
  std::optional<Linear> router{};    ///< Without one, a single expert takes every token.
  std::optional<Experts> experts{};  ///< Without them, the caller runs this layer's.
  std::optional<V4Weights> v4{};
  std::optional<Mlp> mlp{};  ///< In place of a router and experts. It has no backward pass.
};

struct ModelWeights {
  Tensor embedding;  ///< BF16 [V, H]
  std::vector<LayerWeights> layers;
  Tensor gain;
  Tensor head;                          ///< BF16 [V, H]; it may be the embedding
  std::shared_ptr<const void> owner{};  ///< Whatever keeps the tensors alive, if the model should
  std::optional<Connection> connection{};  ///< V4's, from its streams to the last norm
};

/// The projections that take an adapter. Only DeepSeek-V4 has the last three.
enum Site { kQkv, kOut, kQuery, kSharedUp, kSharedDown, kSites };

template <class T>
using BySite = std::array<T, kSites>;

/// A low-rank update of the P projections that lie side by side at a site.
struct DenseLora {
  Tensor a;  ///< BF16 [2 P rank, K]: every A's nearest BF16, and then the nearest to the remainders
  Tensor b;  ///< FP32 [rank, N]: the transposes of the Bs side by side, with any scale folded in

  /// For a backward pass, BF16 [P rank, N]: `b` with each B in rows of its own, and zeros elsewhere
  std::optional<Tensor> spread_b{};
};

/// One projection's update as PEFT has it, with any scale folded in. A rank of 0 stands for none.
struct Factors {
  Tensor a;  ///< FP32 [rank, K]
  Tensor b;  ///< FP32 [N, rank]
};

/// Fills `out` from contiguous factors. Zeros make up for lower ranks.
void join_factors(std::span<const Factors> parts, const DenseLora& out, const Context& context);

struct LayerAdapter {
  BySite<std::optional<DenseLora>> dense{};
  std::optional<Lora> gate_up{};
  std::optional<Lora> down{};
};

class Adapter {
 public:
  explicit Adapter(std::vector<LayerAdapter> layers, std::shared_ptr<const void> owner = {});

  [[nodiscard]] const std::vector<LayerAdapter>& layers() const { return layers_; }

  /// Never 0, and never given out twice.
  [[nodiscard]] int64_t id() const { return id_; }

 private:
  std::vector<LayerAdapter> layers_;
  std::shared_ptr<const void> owner_;
  int64_t id_;
};

/// Layers with and without a window have pages of their own. DeepSeek-V4's have both kinds.
enum LayerKind { kFull, kWindowed };

template <class T>
using ByKind = std::array<T, 2>;

/// One sequence of a batch: a prompt's chunk, one step of decoding, or a whole text.
struct Sequence {
  /// The new ones. A negative entry is the complement of a row of Pass::drawn, and means its token.
  std::span<const int32_t> tokens;
  int start = 0;                             ///< The first one's position
  ByKind<std::span<const int32_t>> pages{};  ///< As in Extent, so none for a whole text
  const Adapter* adapter = nullptr;          ///< Neighbours with the same one share launches.
  int outputs = 0;                           ///< How many of the last tokens are wanted
  Role role = Role::kText;
  Trail trail{};  ///< For DeepSeek-V4
};

using Batch = std::span<const Sequence>;

/// All that the launches depend on, so one CUDA graph serves any batches with equal sizes.
struct BatchSizes {
  /// Rows that share an adapter.
  struct Range {
    int first;
    int count;
    const Adapter* adapter;
    int64_t adapter_id;

    bool operator==(const Range&) const = default;
  };

  int tokens = 0;
  int outputs = 0;
  std::vector<Range> ranges{};
  ByKind<int> pages{};
  ByKind<AttentionSizes> attention{};
  SparseSizes sparse{};           ///< V4's one plan, which counts as the windowed layers'
  ByKind<int> attention_words{};  ///< Where each plan begins
  int words = 0;

  bool operator==(const BatchSizes&) const = default;
};

struct BatchPlan {
  BatchSizes sizes;
  std::vector<int32_t> words;  ///< For the caller to copy to the device
};

/// Writes a layer's experts' result for BF16 `x` [T, H] to `out`, in the order of the stream. In
/// DeepSeek-V4, `out` comes with the shared expert's result, which is the sum's addend.
using OutsideExperts = std::function<void(int layer, const Adapter* adapter, const Tensor& x,
                                          const Routing& routing, const Tensor& out)>;

/// Where one forward pass reads and writes.
struct Pass {
  Tensor words;                   ///< int32: the plan's
  ByKind<Tensor> cache{};         ///< uint8 [pages * page_bytes()]: each layer's pages in turn
  std::optional<Tensor> drawn{};  ///< What sample() wrote
  Tensor hidden;                  ///< BF16 [outputs, H], after the last norm
  OutsideExperts outside{};

  /// For a drafter, BF16 [tokens, taps H]: the streams' mean as they enter each of these layers,
  /// or at the number of layers, the last norm.
  std::span<const int> taps{};
  Tensor tapped{};
  std::optional<Tensor> unnormed{};  ///< BF16 [tokens, H]: what DeepSeek-V4's last norm reads
};

/// Like the ops, it never allocates device memory or synchronises. Threads may share one.
class Model {
 public:
  /// Checks every tensor against the architecture.
  Model(Architecture architecture, ModelWeights weights);

  [[nodiscard]] const Architecture& architecture() const { return architecture_; }
  [[nodiscard]] const ModelWeights& weights() const { return weights_; }
  [[nodiscard]] Device device() const { return weights_.embedding.device; }
  [[nodiscard]] int64_t vocabulary() const { return weights_.head.shape[0]; }
  [[nodiscard]] int64_t hidden_size() const { return weights_.head.shape[1]; }
  [[nodiscard]] int streams() const { return architecture_.v4 ? architecture_.v4->streams : 1; }
  [[nodiscard]] int layers_of(LayerKind kind) const;
  [[nodiscard]] bool has_all_experts() const;

  /// Of one page of a kind, in all layers or in those before `end`.
  [[nodiscard]] int64_t page_bytes(LayerKind kind, int end = INT32_MAX) const;

  /// Throws unless the adapter fits.
  void check(const Adapter& adapter) const;

  /// For a cache of so many `pages`. If every token is wanted, idle rows fill up to `rows`.
  [[nodiscard]] BatchPlan plan(Batch batch, ByKind<int> pages, int rows = 0) const;

  /// For forward() and for logits().
  [[nodiscard]] int64_t workspace_bytes(const BatchSizes& sizes) const;

  void forward(const BatchSizes& sizes, const Pass& pass, const Context& context) const;

  /// From BF16 `hidden` [B, H] to FP32 `out` [B, V], without the architecture's logit_scale.
  /// `compressed_head` is as in DenseWeight, and changes no bit.
  void logits(const Tensor& hidden, const Tensor& out, const Context& context,
              const std::optional<Tensor>& compressed_head = {}) const;

 private:
  Architecture architecture_;
  ModelWeights weights_;
};

/// Adds a hash of the contiguous tensors' bytes to int64 `sum` [1], to notice changes in place.
void checksum(std::span<const Tensor> tensors, const Tensor& sum, const Context& context);

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
