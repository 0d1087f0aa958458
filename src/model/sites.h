// Where a layer's projections are, and how the dense products see them.
#pragma once

#include "core/fail.h"
#include "mxfour/model.h"
#include "ops/views.h"

namespace mxfour::model {

constexpr BySite<Site> kAllSites = {kQkv, kOut, kQuery, kSharedUp, kSharedDown};

/// Up to three that lie side by side.
struct Projections {
  const Linear* linear = nullptr;  // null at a site that the layer lacks
  int parts = 1;
  std::array<int64_t, 2> ends{};  // of the first two

  [[nodiscard]] const Linear& whole() const {
    if (linear == nullptr) fail("model", "the layer has no projection at this site");
    return *linear;
  }
  [[nodiscard]] int64_t outputs() const { return linear == nullptr ? 0 : linear->weight.shape[0]; }
  [[nodiscard]] int64_t inputs() const { return linear == nullptr ? 0 : linear->weight.shape[1]; }
};

inline Projections projections_at(const Model& model, int layer, Site site) {
  const Architecture& a = model.architecture();
  const LayerWeights& own = model.weights().layers[layer];
  const auto cut = [](const Linear& linear, int64_t first) {
    return Projections{
        &linear, first == linear.weight.shape[0] ? 1 : 2, {first, linear.weight.shape[0]}};
  };
  const auto whole = [&](const Linear& linear) { return cut(linear, linear.weight.shape[0]); };
  if (site == kOut) return whole(own.out);
  if (!own.v4) {
    const int64_t queries = int64_t{a.heads} * a.head_size;
    if (site != kQkv) return {};
    return {&own.qkv, 3, {queries, queries + int64_t{a.kv_heads} * a.head_size}};
  }
  if (site == kQkv) return cut(own.qkv, own.qkv.weight.shape[0] - a.head_size);
  if (site == kSharedUp) return cut(own.v4->shared_up, own.v4->shared_up.weight.shape[0] / 2);
  return whole(site == kQuery ? own.v4->query : own.v4->shared_down);
}

inline DenseWeight dense_of(const Linear& linear) {
  DenseWeight weight{as_one_matrix(linear.weight), {}, linear.block};
  if (linear.scales) weight.scales = as_one_matrix(*linear.scales);
  return weight;
}

/// All of a layer's dense matrices.
inline std::vector<DenseWeight> matrices_of(const Model& model, int layer) {
  const LayerWeights& own = model.weights().layers[layer];
  std::vector<DenseWeight> all;
  for (const Site site : kAllSites) {
    if (const Linear* linear = projections_at(model, layer, site).linear)
      all.push_back(dense_of(*linear));
  }
  if (own.router) all.push_back(dense_of(*own.router));
  if (own.mlp) all.insert(all.end(), {dense_of(own.mlp->up), dense_of(own.mlp->down)});
  if (own.v4) all.push_back(own.v4->narrow);
  if (own.v4 && own.v4->compressing) all.push_back(dense_of(*own.v4->compressing));
  return all;
}

}  // namespace mxfour::model
