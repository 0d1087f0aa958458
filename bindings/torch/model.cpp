// The model and its adapters as torch.ops.mxfour_native. Python keeps a model's tensors alive.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "mxfour/loading.h"
#include "named.h"

namespace mxfour::binding {
namespace {

int64_t new_layers_op() { return keep(std::make_shared<std::vector<LayerWeights>>()); }

V4Weights v4_weights(const Named& own) {
  const Linear narrow = own.linear("narrow");
  return {{own.connection("attention"), own.connection("experts")},
          own.linear("query"),
          {narrow.weight, narrow.scales, narrow.block},
          own.maybe(&Named::linear, "compressing"),
          own.maybe(&Named::compressor, "compressor"),
          own.maybe(&Named::compressor, "indexer"),
          own.maybe(&Named::linear, "index_query"),
          own.maybe("router_bias"),
          own.maybe("choices"),
          own.linear("shared_up"),
          own.linear("shared_down")};
}

void add_layer_op(int64_t layers, const std::string& names,
                  const std::vector<TorchTensor>& tensors) {
  const Named own(names, tensors);
  LayerWeights layer{own["attention_gain"],   own.linear("qkv"),
                     own.maybe("query_gain"), own.maybe("key_gain"),
                     own.maybe("sinks"),      own.linear("out"),
                     own["experts_gain"],     own.maybe(&Named::linear, "router")};
  if (own.maybe("narrow")) layer.v4 = v4_weights(own);
  if (own.maybe("up")) layer.mlp = {own.linear("up"), own.linear("down")};
  find<std::vector<LayerWeights>>(layers)->push_back(layer);
}

void add_experts_op(int64_t layers, In gate_up, In down, Maybe gate_up_bias, Maybe down_bias,
                    int64_t hidden, int64_t intermediate, int64_t recipe, double limit) {
  find<std::vector<LayerWeights>>(layers)->back().experts =
      Experts{{view("gate_up", gate_up), {2 * intermediate, hidden, true}},
              {view("down", down), {hidden, intermediate, false}},
              view("gate_up_bias", gate_up_bias),
              view("down_bias", down_bias),
              to_enum("recipe", recipe, Recipe::kSilu),
              static_cast<float>(limit),
              {},
              {}};
}

/// Whether each layer has a window.
std::vector<int64_t> describe_op(const std::string& config) {
  const std::vector<bool> windowed = describe(config).windowed;
  return {windowed.begin(), windowed.end()};
}

int64_t new_model_op(const std::string& config, int64_t layers, const std::string& names,
                     const std::vector<TorchTensor>& tensors) {
  return keep(std::make_shared<const Model>(describe(config), Named(names, tensors).model(layers)));
}

/// `factors` has a pair for each of `places`, which count LayerAdapter's fields through the layers.
/// Returns the object's number and the adapter's id.
std::vector<int64_t> new_adapter_op(int64_t count, const std::vector<int64_t>& places,
                                    const std::vector<TorchTensor>& factors) {
  std::vector<LayerAdapter> layers(count);
  for (size_t i = 0; i < places.size(); ++i) {
    LayerAdapter& layer = layers.at(places[i] / kAdapterFields);
    const Tensor a = view("A", factors.at(2 * i));
    const Tensor b = view("B", factors.at(2 * i + 1));
    if (const int64_t field = places[i] % kAdapterFields; field < kSites) {
      layer.dense.at(field) = {a, b};
    } else {
      (field == kSites ? layer.gate_up : layer.down) = {a, b};
    }
  }
  const auto adapter = std::make_shared<const Adapter>(
      std::move(layers), std::make_shared<const std::vector<TorchTensor>>(factors));
  return {keep(adapter), adapter->id()};
}

/// Whole texts of these `lengths`. If the cache has `pages`, each text fills an equal share.
void forward_op(int64_t number, int64_t adapter_number, In tokens,
                const std::vector<int64_t>& lengths, int64_t count, In full, In windowed,
                const std::string& kernels, In hidden, const std::vector<int64_t>& taps,
                Maybe tapped) {
  const auto model = find<const Model>(number);
  const auto adapter = find<const Adapter>(adapter_number);
  if (adapter) model->check(*adapter);
  const std::vector<int> layers = saturated(taps);
  Pass pass{.words = {},
            .cache = {view("cache", full), view("cache", windowed)},
            .hidden = view("hidden", hidden),
            .outside = run_experts_in_python,
            .taps = layers,
            .tapped = view("tapped", tapped).value_or(Tensor{})};
  const int pages = saturated(count);
  std::vector<int32_t> numbers(pages);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<Sequence> batch;
  const std::span<const int32_t> all = host_words("tokens", tokens);
  if (std::accumulate(lengths.begin(), lengths.end(), int64_t{0}) != std::ssize(all))
    fail("forward", "the lengths do not add up to the tokens");
  for (size_t i = 0, first = 0; i < lengths.size(); first += lengths[i++]) {
    const size_t share = pages / lengths.size();
    const std::span<const int32_t> own = std::span(numbers).subspan(i * share, share);
    if (lengths[i] > 0)
      batch.push_back({all.subspan(first, lengths[i]),
                       0,
                       {own, own},
                       adapter.get(),
                       static_cast<int>(lengths[i])});
  }
  const BatchPlan plan = model->plan(batch, {pages, pages});
  const TorchTensor words = words_like(hidden, plan.words);
  pass.words = view("words", words);
  model->forward(plan.sizes, pass,
                 *Call(hidden, kernels, std::nullopt, model->workspace_bytes(plan.sizes)));
}

void checksum_op(const std::vector<TorchTensor>& tensors, In sum) {
  std::vector<Tensor> views;
  views.reserve(tensors.size());
  for (const TorchTensor& tensor : tensors) views.push_back(view("checksum", tensor));
  checksum(views, view("sum", sum), *Call(sum));
}

/// `factors` has A and B for each projection.
void join_factors_op(const std::vector<TorchTensor>& factors, In a, In b, Maybe spread_b) {
  std::vector<Factors> parts;
  for (size_t i = 0; i < factors.size(); i += 2)
    parts.push_back({view("A", factors[i]), view("B", factors.at(i + 1))});
  join_factors(parts, {view("a", a), view("b", b), view("spread_b", spread_b)}, *Call(a));
}

/// The op returns whether it succeeded.
template <class... Values>
void call_python(const char* op, const Values&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  if (torch_call_dispatcher(op, "", stack, TORCH_ABI_VERSION) != 0 ||
      !torch::stable::detail::to<bool>(stack[0])) {
    fail("model", op, " failed");
  }
}

}  // namespace

void run_experts_in_python(int layer, const Adapter* adapter, const Tensor& x,
                           const Routing& routing, const Tensor& out) {
  call_python("mxfour::run_experts", int64_t{layer},
              adapter == nullptr ? int64_t{0} : adapter->id(), borrowed(x), borrowed(routing.ids),
              borrowed(routing.weights), borrowed(out));
}

void differentiate_experts_in_python(const Tensor& x, const Routing& routing,
                                     const Tensor& grad_out, const Tensor& grad_x,
                                     const Tensor& grad_weights) {
  call_python("mxfour::differentiate_experts", borrowed(x), borrowed(routing.ids),
              borrowed(routing.weights), borrowed(grad_out), borrowed(grad_x),
              borrowed(grad_weights));
}

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("describe(str config) -> int[]");
  m.def("new_layers() -> int");
  m.def("add_layer(int layers, str names, Tensor[] tensors) -> ()");
  m.def(
      "add_experts(int layers, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? "
      "down_bias, "
      "int hidden, int intermediate, int recipe, float limit) -> ()");
  m.def("new_model(str config, int layers, str names, Tensor[] tensors) -> int");
  m.def("new_adapter(int layers, int[] places, Tensor[] factors) -> int[]");
  m.def(
      "forward(int model, int adapter, Tensor tokens, int[] lengths, int pages, Tensor(a!) full, "
      "Tensor(b!) windowed, str kernels, Tensor(c!) hidden, int[] taps=[], Tensor(d!)? "
      "tapped=None) -> ()");
  m.def("join_factors(Tensor[] factors, Tensor(a!) a, Tensor(b!) b, Tensor(c!)? spread_b) -> ()");
  m.def("checksum(Tensor[] tensors, Tensor(a!) sum) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("describe", TORCH_BOX(&describe_op));
  m.impl("new_layers", TORCH_BOX(&new_layers_op));
  m.impl("add_layer", TORCH_BOX(&add_layer_op));
  m.impl("add_experts", TORCH_BOX(&add_experts_op));
  m.impl("new_model", TORCH_BOX(&new_model_op));
  m.impl("new_adapter", TORCH_BOX(&new_adapter_op));
  m.impl("forward", TORCH_BOX(&forward_op));
  m.impl("join_factors", TORCH_BOX(&join_factors_op));
  m.impl("checksum", TORCH_BOX(&checksum_op));
}

}  // namespace mxfour::binding
