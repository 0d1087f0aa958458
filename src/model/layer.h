// The one kind of layer, and the buffers that all layers of a pass share.
#pragma once

#include "core/arena.h"
#include "mxfour/model.h"

namespace mxfour::model {

/// Experts and adapters take so many rows at once, which bounds their scratch.
constexpr int kMaxRangeTokens = 8192;

/// A plan's words begin with these arrays, each with an entry for every token.
enum TokenWords { kTokens, kPositions, kWanted, kZeros, kOnes, kTokenArrays };

inline int64_t first_word(TokenWords array, int tokens) {
  return array * round_up(int64_t{tokens}, 4);
}

struct Buffers {
  Tensor x;  // the residual stream
  Tensor normed;
  Tensor branch;  // what the next norm adds to x
  Tensor turns;
  Tensor qkv;
  Tensor heads;
  Tensor logits;  // the routers'
  Routing routing;
  Tensor status;
  Tensor sums;  // of an adapted projection, before its rounding
  Tensor low;
  std::span<std::byte> scratch;

  Buffers(Arena& arena, const Model& model, const BatchSizes& sizes);
};

/// One layer in one pass.
class Layer {
 public:
  Layer(const Model& model, int index, const BatchSizes& sizes, const Pass& pass,
        const Buffers& buffers, const Context& context);

  /// Leaves its second branch for the next norm to add.
  void forward() const;

 private:
  using Range = BatchSizes::Range;

  void attend() const;
  [[nodiscard]] Routing norm_and_route() const;
  [[nodiscard]] bool try_norm_and_route(const Linear& router) const;
  void run_experts(const Routing& all) const;
  void project(const Linear& linear, std::optional<DenseLora> LayerAdapter::*site, const Tensor& x,
               const Tensor& out) const;
  void project_adapted(const Linear& linear, const DenseLora& lora, const Tensor& x,
                       const Tensor& out) const;

  const Architecture* architecture_;
  const LayerWeights* weights_;
  int index_;
  const BatchSizes* sizes_;
  const Pass* pass_;
  const Buffers* buffers_;
  const Context* context_;
};

/// Adds the branch to the residual stream if `adds`, and normalises that into `out`.
void add_and_norm(const Architecture& architecture, const Buffers& buffers, const Tensor& gain,
                  bool adds, const Tensor& out, const Context& context);

/// out = x W^T + bias.
void project(const Linear& linear, const Tensor& x, const Tensor& out, const Context& context);

/// A layer's experts with the updates that an adapter has for them.
Experts adapted(const Experts& experts, const Adapter* adapter, int layer);

}  // namespace mxfour::model
