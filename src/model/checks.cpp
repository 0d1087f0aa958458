// Whether tensors fit an architecture, and adapters a model.
#include "model/sites.h"
#include "mxfour/mhc.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "model";
constexpr BySite<const char*> kSiteNames = {"qkv", "out", "query", "shared up", "shared down"};

class WeightChecks {
 public:
  WeightChecks(Device device, std::string prefix)
      : arguments_(kWhere, device), prefix_(std::move(prefix)) {}

  void operator()(const std::string& name, const std::optional<Tensor>& tensor,
                  Arguments::Shape shape, DType type = DType::kBFloat16) const {
    if (tensor) std::ignore = arguments_.dense(prefix_ + name, *tensor, {type}, shape);
  }

  void operator()(const std::string& name, const Linear& linear, int64_t rows,
                  int64_t columns) const {
    (*this)(name, linear.weight, {rows, columns}, linear.scales ? DType::kUInt8 : DType::kBFloat16);
    if (linear.scales && !linear.scales->is_contiguous())
      fail(kWhere, prefix_, name, "'s scales must be contiguous");
    (*this)(name + "'s bias", linear.bias, {linear.weight.shape[0]});
  }

  void operator()(const std::string& name, const std::optional<DenseLora>& lora,
                  const model::Projections& at) const {
    if (!lora) return;
    if (at.linear == nullptr) fail(kWhere, prefix_, name, " is for a projection that is not there");
    const int64_t rank = lora->b.shape[0];
    if (rank < 1 || rank > Lora::kMaxRank)
      fail(kWhere, prefix_, name, " must have a rank from 1 to ", Lora::kMaxRank, ", got ", rank);
    (*this)(name + "'s A", lora->a, {2 * rank * at.parts, at.inputs()});
    std::ignore = arguments_.aligned<float>(prefix_ + name + "'s B", lora->b, DType::kFloat32,
                                            {rank, at.outputs()});
    (*this)(name + "'s spread B", lora->spread_b, {rank * at.parts, at.outputs()});
  }

  void operator()(const std::string& name, const Connection& connection, const Model& model,
                  bool is_last = false) const {
    const int64_t n = model.streams();
    const int64_t mixes = is_last ? n : n * (n + 2);
    (*this)(name + "'s fn", connection.fn, {mixes, n * model.hidden_size()}, DType::kFloat32);
    (*this)(name + "'s scale", connection.scale, {is_last ? 1 : 3}, DType::kFloat32);
    (*this)(name + "'s base", connection.base, {mixes}, DType::kFloat32);
  }

 private:
  Arguments arguments_;
  std::string prefix_;
};

DType gain_type(const Architecture& a) { return a.v4 ? DType::kFloat32 : DType::kBFloat16; }

void check_v4(const Architecture& a, const V4Architecture& v4) {
  const SparseShape& shape = v4.attention;
  for (const int ratio : v4.ratios) std::ignore = sparse_page_bytes(shape, ratio);
  if (shape.heads != a.heads || shape.size != a.head_size || shape.window != a.window)
    fail(kWhere, "the attention's shape must have the architecture's heads and window");
  if (a.windowed != std::vector(v4.ratios.size(), true))
    fail(kWhere, "every layer must have a window and a ratio");
  if (v4.compressed_frequencies.size() != kTurnedPairs)
    fail(kWhere, "there must be ", kTurnedPairs, " compressed frequencies");
  if (v4.qdq_block != 0 && v4.qdq_block != 32 && v4.qdq_block != 128)
    fail(kWhere, "qdq_block must be 0, 32 or 128, got ", v4.qdq_block);
  if (v4.streams < 1 || v4.streams > MhcSite::kMaxStreams)
    fail(kWhere, "there must be 1 to ", MhcSite::kMaxStreams, " streams, got ", v4.streams);
}

/// The layers share their buffers, so they have the first one's sizes. The ops check the rest.
void check_v4_layer(const Model& model, int index, const WeightChecks& check) {
  const V4Architecture& v4 = model.architecture().v4.value();
  const SparseShape& shape = v4.attention;
  const LayerWeights& layer = model.weights().layers[index];
  const V4Weights& own = layer.v4.value();
  const int ratio = v4.ratios[index];
  const auto inputs = [&](Site site) { return model::projections_at(model, 0, site).inputs(); };
  const int64_t hidden = model.hidden_size();
  for (const Site site : model::kAllSites) {
    if (inputs(site) % 32 != 0)
      fail(kWhere, "the inputs of ", kSiteNames[site], " must be a multiple of 32, got ",
           inputs(site));
  }
  for (const Connection& connection : own.connections) check("connection", connection, model);
  check("qkv", layer.qkv, inputs(kQuery) + shape.size, hidden);
  check("query gain", layer.query_gain, {inputs(kQuery)}, DType::kFloat32);
  check("query", own.query, int64_t{shape.heads} * shape.size, inputs(kQuery));
  check("out", layer.out, hidden, inputs(kOut));
  check("shared up", own.shared_up, 2 * inputs(kSharedDown), hidden);
  check("shared down", own.shared_down, hidden, inputs(kSharedDown));
  if (layer.router)
    check("router's bias", own.router_bias, {layer.router->weight.shape[0]}, DType::kFloat32);
  check("choices", own.choices, {model.vocabulary(), model.architecture().top_k}, DType::kInt64);
  const auto& [groups, rows, columns, unused] = own.narrow.values.shape;
  if (groups * rows != inputs(kOut) || groups * columns != own.query.weight.shape[0])
    fail(kWhere, "the groups of layer ", index, " do not lead from its heads to its out");
  if (!layer.query_gain || !layer.key_gain || !layer.sinks || !layer.router ||
      own.compressing.has_value() != (ratio != 0) ||
      own.index_query.has_value() != (ratio == kFineRatio)) {
    fail(kWhere, "layer ", index, " lacks a part, or has one that its ratio has no use for");
  }
  if (own.compressing)
    check("compressing", *own.compressing, sparse_projections(shape, ratio), hidden);
  if (own.index_query)
    check("index query", *own.index_query, int64_t{shape.index_heads} * kIndexSize, inputs(kQuery));
}

void check_layer(const Model& model, int index) {
  const Architecture& architecture = model.architecture();
  const LayerWeights& layer = model.weights().layers[index];
  const WeightChecks check(model.device(), "layer " + std::to_string(index) + "'s ");
  const int64_t hidden = model.hidden_size();
  const int64_t size = architecture.head_size;
  const DType gains = gain_type(architecture);
  check("attention gain", layer.attention_gain, {hidden}, gains);
  check("experts' gain", layer.experts_gain, {hidden}, gains);
  check("key gain", layer.key_gain, {size}, gains);
  check("sinks", layer.sinks, {architecture.heads}, gains);
  if (layer.v4.has_value() != architecture.v4.has_value())
    fail(kWhere, "layer ", index, " is not of the architecture's kind");
  if (layer.v4) {
    check_v4_layer(model, index, check);
  } else {
    check("qkv", layer.qkv, (architecture.heads + 2 * architecture.kv_heads) * size, hidden);
    check("out", layer.out, hidden, architecture.heads * size);
    check("query gain", layer.query_gain, {size});
  }
  const std::optional<Mlp>& first = model.weights().layers[0].mlp;
  if (layer.mlp.has_value() != first.has_value() || (first && (layer.router || layer.v4)))
    fail(kWhere, "either all layers have an MLP and no router, or none has one");
  if (layer.mlp && first) {
    const int64_t inner = first->down.weight.shape[1];
    if (inner % 8 != 0) fail(kWhere, "an MLP's width must be a multiple of 8, got ", inner);
    check("up", layer.mlp->up, 2 * inner, hidden);
    check("down", layer.mlp->down, hidden, inner);
  }
  const int64_t experts = layer.experts ? layer.experts->gate_up.data.shape[0] : kAny;
  if (layer.router) check("router", *layer.router, experts, hidden);
  if (layer.router &&
      (architecture.top_k < 1 || architecture.top_k > layer.router->weight.shape[0]))
    fail(kWhere, "top_k must be from 1 to ", layer.router->weight.shape[0], ", got ",
         architecture.top_k);
  if (!layer.router && experts > 1) fail(kWhere, "layer ", index, " has experts and no router");
}

}  // namespace

Model::Model(Architecture architecture, ModelWeights weights)
    : architecture_(std::move(architecture)), weights_(std::move(weights)) {
  const Architecture& a = architecture_;
  if (a.v4) check_v4(a, *a.v4);
  if (!a.v4)
    std::ignore = plan_attention({a.heads, a.kv_heads, a.head_size, a.window}, device(), {}, 0);
  if (weights_.layers.empty() || weights_.layers.size() != a.windowed.size())
    fail(kWhere, "there must be ", a.windowed.size(), " layers, got ", weights_.layers.size());
  if (const int pairs = a.v4 ? kTurnedPairs : a.head_size / 2; std::ssize(a.frequencies) != pairs)
    fail(kWhere, "there must be ", pairs, " frequencies, got ", a.frequencies.size());
  if (layers_of(kWindowed) > 0 && a.window == 0) fail(kWhere, "windowed layers need a window");
  if (hidden_size() % 32 != 0)
    fail(kWhere, "the hidden size must be a multiple of 32, got ", hidden_size());
  const WeightChecks check(device(), "the ");
  check("head", weights_.head, {kAny, kAny});
  check("embedding", weights_.embedding, {vocabulary(), hidden_size()});
  check("last gain", weights_.gain, {hidden_size()}, gain_type(a));
  if (weights_.connection.has_value() != (a.v4 && !a.v4->attention.is_v41))
    fail(kWhere, "DeepSeek-V4, and no other model, has a last connection");
  if (weights_.connection) check("last connection", *weights_.connection, *this, true);
  if (!weights_.embedding.has_aligned_rows()) fail(kWhere, "the embedding must be 16-byte aligned");
  for (int i = 0; i < std::ssize(weights_.layers); ++i) check_layer(*this, i);
}

void Model::check(const Adapter& adapter) const {
  if (adapter.layers().size() != weights_.layers.size())
    fail(kWhere, "an adapter must have ", weights_.layers.size(), " layers, got ",
         adapter.layers().size());
  for (size_t i = 0; i < weights_.layers.size(); ++i) {
    const WeightChecks check(device(), "the adapter of layer " + std::to_string(i) + "'s ");
    for (const Site site : model::kAllSites) {
      check(kSiteNames[site], adapter.layers()[i].dense[site],
            model::projections_at(*this, static_cast<int>(i), site));
    }
    if (const std::optional<Experts>& experts = weights_.layers[i].experts) {
      const Arguments arguments(kWhere, device());
      const auto check_experts = [&](const std::optional<Lora>& lora, const Weights& matrices) {
        std::ignore =
            arguments.update("the experts' adapter", lora, matrices.data.shape[0],
                             arguments.rank_of("the experts' adapter", lora), matrices.shape);
      };
      check_experts(adapter.layers()[i].gate_up, experts->gate_up);
      check_experts(adapter.layers()[i].down, experts->down);
    }
  }
}

}  // namespace mxfour
