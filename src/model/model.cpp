#include <algorithm>
#include <atomic>

#include "model/layer.h"
#include "mxfour/dense.h"
#include "ops/arguments.h"
#include "ops/views.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "model";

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
    (*this)(name, linear.weight, {rows, columns});
    (*this)(name + "'s bias", linear.bias, {linear.weight.shape[0]});
  }

  void operator()(const std::string& name, const std::optional<DenseLora>& lora, int64_t parts,
                  const Tensor& weight) const {
    if (!lora) return;
    const int64_t rank = lora->b.shape[0];
    if (rank < 1 || rank > Lora::kMaxRank)
      fail(kWhere, prefix_, name, " must have a rank from 1 to ", Lora::kMaxRank, ", got ", rank);
    (*this)(name + "'s A", lora->a, {2 * parts * rank, weight.shape[1]});
    (*this)(name + "'s B", lora->b, {rank, weight.shape[0]}, DType::kFloat32);
    (*this)(name + "'s spread B", lora->spread_b, {parts * rank, weight.shape[0]});
  }

 private:
  Arguments arguments_;
  std::string prefix_;
};

void check_layer(const Model& model, int index) {
  const Architecture& architecture = model.architecture();
  const LayerWeights& layer = model.weights().layers[index];
  const WeightChecks check(model.device(), "layer " + std::to_string(index) + "'s ");
  const int64_t hidden = model.hidden_size();
  const int64_t size = architecture.head_size;
  check("attention gain", layer.attention_gain, {hidden});
  check("experts' gain", layer.experts_gain, {hidden});
  check("qkv", layer.qkv, (architecture.heads + 2 * architecture.kv_heads) * size, hidden);
  check("out", layer.out, hidden, architecture.heads * size);
  check("query gain", layer.query_gain, {size});
  check("key gain", layer.key_gain, {size});
  check("sinks", layer.sinks, {architecture.heads});
  const int64_t experts = layer.experts ? layer.experts->gate_up.data.shape[0] : kAny;
  if (layer.router) check("router", *layer.router, experts, hidden);
  if (layer.router &&
      (architecture.top_k < 1 || architecture.top_k > layer.router->weight.shape[0]))
    fail(kWhere, "top_k must be from 1 to ", layer.router->weight.shape[0], ", got ",
         architecture.top_k);
  if (!layer.router && experts > 1) fail(kWhere, "layer ", index, " has experts and no router");
}

/// out[i] = scale * table[indices[i]]
LookUpProblem look_up(const Tensor& table, const int32_t* indices, float scale, const Tensor& out) {
  LookUpProblem problem{};
  problem.rows = static_cast<int>(out.shape[0]);
  problem.columns = static_cast<int>(out.shape[1]);
  problem.multiplier = scale;
  problem.table = table.as<Bf16>();
  problem.indices = indices;
  problem.out = out.as<Bf16>();
  return problem;
}

int64_t new_adapter_id() {
  static std::atomic<int64_t> latest = 0;
  return ++latest;
}

}  // namespace

Adapter::Adapter(std::vector<LayerAdapter> layers, std::shared_ptr<const void> owner)
    : layers_(std::move(layers)), owner_(std::move(owner)), id_(new_adapter_id()) {}

Model::Model(Architecture architecture, ModelWeights weights)
    : architecture_(std::move(architecture)), weights_(std::move(weights)) {
  const Architecture& a = architecture_;
  std::ignore = plan_attention({a.heads, a.kv_heads, a.head_size, a.window}, device(), {}, 0);
  if (weights_.layers.empty() || weights_.layers.size() != a.windowed.size())
    fail(kWhere, "there must be ", a.windowed.size(), " layers, got ", weights_.layers.size());
  if (std::ssize(a.frequencies) != a.head_size / 2)
    fail(kWhere, "there must be ", a.head_size / 2, " frequencies, got ", a.frequencies.size());
  if (layers_of(kWindowed) > 0 && a.window == 0) fail(kWhere, "windowed layers need a window");
  if (hidden_size() % 32 != 0)
    fail(kWhere, "the hidden size must be a multiple of 32, got ", hidden_size());
  const WeightChecks check(device(), "the ");
  check("head", weights_.head, {kAny, kAny});
  check("embedding", weights_.embedding, {vocabulary(), hidden_size()});
  check("last gain", weights_.gain, {hidden_size()});
  if (!weights_.embedding.has_aligned_rows()) fail(kWhere, "the embedding must be 16-byte aligned");
  for (int i = 0; i < std::ssize(weights_.layers); ++i) check_layer(*this, i);
}

int Model::layers_of(LayerKind kind) const {
  return static_cast<int>(std::ranges::count(architecture_.windowed, kind == kWindowed));
}

bool Model::has_all_experts() const {
  return std::ranges::all_of(weights_.layers,
                             [](const LayerWeights& layer) { return layer.experts.has_value(); });
}

int64_t Model::page_bytes(LayerKind kind) const {
  return element_bytes(DType::kBFloat16) * layers_of(kind) * 2 * architecture_.kv_heads *
         kPageTokens * architecture_.head_size;
}

void Model::check(const Adapter& adapter) const {
  if (adapter.layers().size() != weights_.layers.size())
    fail(kWhere, "an adapter must have ", weights_.layers.size(), " layers, got ",
         adapter.layers().size());
  for (size_t i = 0; i < weights_.layers.size(); ++i) {
    const WeightChecks check(device(), "the adapter of layer " + std::to_string(i) + "'s ");
    check("qkv", adapter.layers()[i].qkv, 3, weights_.layers[i].qkv.weight);
    check("out", adapter.layers()[i].out, 1, weights_.layers[i].out.weight);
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

int64_t Model::workspace_bytes(const BatchSizes& sizes) const {
  Arena arena;
  std::ignore = model::Buffers(arena, *this, sizes);
  return arena.used();
}

void Model::forward(const BatchSizes& sizes, const Pass& pass, const Context& context) const {
  const Arguments arguments(kWhere, device());
  const auto* words = arguments.aligned<int32_t>("words", pass.words, DType::kInt32, {sizes.words});
  std::ignore = arguments.aligned<Bf16>("hidden", pass.hidden, DType::kBFloat16,
                                        {sizes.outputs, hidden_size()});
  if (!pass.outside && !has_all_experts()) fail(kWhere, "nothing runs the experts that it lacks");
  Arena arena(context.workspace.data());
  const model::Buffers buffers(arena, *this, sizes);
  Context inner = arguments.resolve(context, arena.used());
  inner.workspace = buffers.scratch;
  const auto array = [&](model::TokenWords which) {
    return words + first_word(which, sizes.tokens);
  };

  LookUpProblem embedding =
      look_up(weights_.embedding, array(model::kTokens), architecture_.embedding_scale, buffers.x);
  embedding.drawn = pass.drawn ? pass.drawn->as<Scored>() : nullptr;
  model::ask_for_turns(embedding, architecture_, pass.words, buffers.turns);
  arguments.backend().look_up(embedding, device(), inner);

  for (int i = 0; i < std::ssize(weights_.layers); ++i)
    model::Layer(*this, i, sizes, pass, buffers, inner).forward(i > 0);

  const bool wants_all = sizes.outputs == sizes.tokens;
  rms_norm(buffers.x, model::norm_with(architecture_, weights_.gain),
           wants_all ? pass.hidden : buffers.normed, inner, buffers.branch);
  arguments.run(arguments.backend().look_up,
                look_up(buffers.normed, array(model::kWanted), 1, pass.hidden),
                wants_all ? 0 : sizes.outputs, inner);
}

void Model::logits(const Tensor& hidden, const Tensor& out, const Context& context,
                   const std::optional<Tensor>& compressed_head) const {
  const Arguments arguments(kWhere, device());
  std::ignore = arguments.dense("hidden", hidden, {DType::kBFloat16}, {kAny, hidden_size()});
  std::ignore = arguments.floats("logits", out, {hidden.shape[0], vocabulary()});
  const Projection head{{.values = as_one_matrix(weights_.head), .compressed = compressed_head},
                        in_one_group(out)};
  dense_forward({&head, 1}, in_one_group(hidden), {}, context);
}

}  // namespace mxfour
