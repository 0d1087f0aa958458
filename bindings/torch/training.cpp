// The model's passes in training as torch.ops.mxfour_native. Their tensors come contiguous.
#include "mxfour/training.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "objects.h"

namespace mxfour::binding {
namespace {

using Tensors = std::vector<TorchTensor>;

/// Calls visit(field, tensors) for each of `fields`, which count LayerAdapter's and then the two
/// connections. The dense ones have `dense` tensors each, and the others two.
template <class Visit>
void for_each_field(const std::vector<int64_t>& fields, const Tensors& tensors, size_t dense,
                    const Visit& visit) {
  for (size_t next = 0; const int64_t field : fields) {
    std::vector<Tensor> own(field < kSites ? dense : 2);
    for (Tensor& tensor : own) tensor = view("a factor", tensors.at(next++));
    visit(field, own);
  }
}

LayerPass pass_of(int64_t layer, int64_t keep, const std::vector<int64_t>& fields,
                  const Tensors& factors, In words, In turns, In x) {
  LayerPass pass{.layer = saturated(layer),
                 .keep = to_enum("keep", keep, Keep::kAll),
                 .words = view("words", words),
                 .turns = view("turns", turns),
                 .x = view("x", x),
                 .outside = run_experts_in_python,
                 .outside_gradients = differentiate_experts_in_python};
  LayerAdapter& adapter = pass.adapter;
  for_each_field(fields, factors, 3, [&](int64_t field, const std::vector<Tensor>& own) {
    if (field < kSites) adapter.dense.at(field) = {own[0], own[1], own[2]};
    if (field >= kSites) (field == kSites ? adapter.gate_up : adapter.down) = {own[0], own[1]};
  });
  return pass;
}

/// `tokens` are on the host, and may be empty. Returns the object's number, its words and its
/// turns.
std::tuple<int64_t, TorchTensor, TorchTensor> begin_op(int64_t model,
                                                       const std::vector<int64_t>& lengths,
                                                       In tokens, In x) {
  const auto training = std::make_shared<const Training>(
      find<const Model>(model), saturated(lengths), host_words("tokens", tokens));
  const TorchTensor words = words_like(x, training->words());
  const TorchTensor turns = torch::stable::new_empty(x, {x.size(0), training->turn_columns()});
  training->begin(view("words", words), view("turns", turns), *Call(x));
  return {keep(training), words, turns};
}

/// Returns what is kept.
TorchTensor forward_op(int64_t number, int64_t layer, int64_t keep,
                       const std::vector<int64_t>& fields, const Tensors& factors, In words,
                       In turns, In x, const std::string& kernels, In out) {
  const auto training = find<const Training>(number);
  LayerPass pass = pass_of(layer, keep, fields, factors, words, turns, x);
  TorchTensor kept = torch::stable::new_empty(x, {training->kept_bytes(pass)},
                                              torch::headeronly::ScalarType::Byte);
  pass.kept = view("kept", kept);
  training->forward(pass, view("out", out),
                    *Call(x, kernels, std::nullopt, training->workspace_bytes(pass, false)));
  return kept;
}

void backward_op(int64_t number, int64_t layer, int64_t keep, const std::vector<int64_t>& fields,
                 const Tensors& factors, In words, In turns, In x, const std::string& kernels,
                 In kept, In grad_out, In grad_x, const std::vector<int64_t>& wanted,
                 const Tensors& grads) {
  const auto training = find<const Training>(number);
  LayerPass pass = pass_of(layer, keep, fields, factors, words, turns, x);
  pass.kept = view("kept", kept);
  LayerGradients gradients{view("grad_x", grad_x)};
  for_each_field(wanted, grads, 2, [&](int64_t field, const std::vector<Tensor>& own) {
    if (field < kSites) {
      gradients.dense.at(field) = {own[0], own[1]};
    } else if (field < kAdapterFields) {
      (field == kSites ? gradients.gate_up : gradients.down) = {own[0], own[1]};
    } else {
      gradients.connections.at(field - kAdapterFields) = {own[0], own[1]};
    }
  });
  training->backward(pass, view("grad_out", grad_out), gradients,
                     *Call(x, kernels, std::nullopt, training->workspace_bytes(pass, true)));
}

void finish_op(int64_t number, In x, In hidden) {
  const auto training = find<const Training>(number);
  training->finish(view("x", x), view("hidden", hidden),
                   *Call(x, {}, std::nullopt, training->finish_workspace_bytes(false)));
}

/// `grads` has a ConnectionGradients, or nothing.
void finish_backward_op(int64_t number, In x, In grad_hidden, In grad_x, const Tensors& grads) {
  const auto training = find<const Training>(number);
  std::optional<ConnectionGradients> wanted;
  if (!grads.empty()) wanted = {view("fn", grads[0]), view("terms", grads.at(1))};
  training->finish_backward(view("x", x), view("grad_hidden", grad_hidden), view("grad_x", grad_x),
                            wanted,
                            *Call(x, {}, std::nullopt, training->finish_workspace_bytes(true)));
}

}  // namespace

#define MXFOUR_LAYER_ARGUMENTS                                                        \
  "int training, int layer, int keep, int[] fields, Tensor[] factors, Tensor words, " \
  "Tensor turns, Tensor x, str kernels, "

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "begin_training(int model, int[] lengths, Tensor tokens, Tensor x) -> (int, Tensor, Tensor)");
  m.def("layer(" MXFOUR_LAYER_ARGUMENTS "Tensor(a!) out) -> Tensor");
  m.def("layer_backward(" MXFOUR_LAYER_ARGUMENTS
        "Tensor kept, Tensor grad_out, Tensor(a!) grad_x, int[] wanted, Tensor(b!)[] grads) -> ()");
  m.def("finish(int training, Tensor x, Tensor(a!) hidden) -> ()");
  m.def(
      "finish_backward(int training, Tensor x, Tensor grad_hidden, Tensor(a!) grad_x, "
      "Tensor(b!)[] grads) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("begin_training", TORCH_BOX(&begin_op));
  m.impl("layer", TORCH_BOX(&forward_op));
  m.impl("layer_backward", TORCH_BOX(&backward_op));
  m.impl("finish", TORCH_BOX(&finish_op));
  m.impl("finish_backward", TORCH_BOX(&finish_backward_op));
}

}  // namespace mxfour::binding
