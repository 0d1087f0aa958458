// The expert block and the MXFP4 linear as torch.ops.mxfour_native.
#include <torch/csrc/stable/library.h>

#include <vector>

#include "convert.h"
#include "mxfour/experts.h"
#include "mxfour/linear.h"

namespace mxfour::binding {
namespace {

std::optional<Lora> lora_of(const std::string& name, Maybe a, Maybe b) {
  if (!a && !b) return std::nullopt;
  if (!a || !b) fail(name, "an adapter needs both of its factors");
  return Lora{view(name, *a), view(name, *b)};
}

Experts experts_of(const Tensor& gate_up, const Tensor& down, int64_t hidden,
                   int64_t intermediate) {
  Experts experts;
  experts.gate_up = {gate_up, {2 * intermediate, hidden, true}};
  experts.down = {down, {hidden, intermediate, false}};
  return experts;
}

Experts experts_of(In gate_up, In down, Maybe gate_up_bias, Maybe down_bias, Maybe gate_up_a,
                   Maybe gate_up_b, Maybe down_a, Maybe down_b, int64_t hidden,
                   int64_t intermediate, int64_t recipe, double limit) {
  Experts experts = experts_of(view("gate_up", gate_up), view("down", down), hidden, intermediate);
  experts.gate_up_bias = view("gate_up_bias", gate_up_bias);
  experts.down_bias = view("down_bias", down_bias);
  experts.gate_up_lora = lora_of("gate_up_lora", gate_up_a, gate_up_b);
  experts.down_lora = lora_of("down_lora", down_a, down_b);
  experts.recipe = to_enum("recipe", recipe, Recipe::kSilu);
  experts.limit = static_cast<float>(limit);
  return experts;
}

/// {forward workspace, saved} bytes.
std::vector<int64_t> experts_bytes_op(int64_t cuda_index, int64_t count, int64_t hidden,
                                      int64_t intermediate, int64_t gate_up_rank, int64_t down_rank,
                                      int64_t slots) {
  const Tensor data = Tensor::dense(nullptr, DType::kUInt8, {count, 0}, device_at(cuda_index));
  const auto of_rank = [&](int64_t rank) {
    const Tensor factor = Tensor::dense(nullptr, DType::kFloat32, {count, rank, 0});
    return rank == 0 ? std::nullopt : std::optional(Lora{factor, factor});
  };
  Experts experts = experts_of(data, data, hidden, intermediate);
  experts.gate_up_lora = of_rank(gate_up_rank);
  experts.down_lora = of_rank(down_rank);
  return {experts_workspace_bytes(experts, slots, false), experts_saved_bytes(experts, slots)};
}

int64_t linear_bytes_op(In weight, int64_t rows, int64_t columns, int64_t rank, int64_t tokens) {
  return linear_workspace_bytes({view("weight", weight), {rows, columns, false}}, tokens, rank);
}

void linear_op(In x, In weight, Maybe bias, Maybe a, Maybe b, int64_t rows, int64_t columns,
               bool backward, const std::string& kernels, In out, Maybe workspace) {
  const Weights weights{view("weight", weight), {rows, columns, false}};
  const Input input("x", x);
  Output output("out", out);
  const std::optional<Lora> lora = lora_of("lora", a, b);
  Call call(weight, kernels, workspace,
            linear_workspace_bytes(weights, (*input).shape[0], lora ? lora->a.shape[1] : 0));
  if (backward) {
    linear_backward(weights, *input, *output, *call, lora);
  } else {
    linear_forward(weights, *input, view("bias", bias), *output, *call, lora);
  }
  output.finish();
}

void experts_op(In x, In ids, In weights, In gate_up, In down, Maybe gate_up_bias, Maybe down_bias,
                Maybe gate_up_a, Maybe gate_up_b, Maybe down_a, Maybe down_b, int64_t hidden,
                int64_t intermediate, int64_t recipe, double limit, const std::string& kernels,
                In status, In out, Maybe saved, Maybe workspace, Maybe addend) {
  const Experts experts = experts_of(gate_up, down, gate_up_bias, down_bias, gate_up_a, gate_up_b,
                                     down_a, down_b, hidden, intermediate, recipe, limit);
  const Input dense_ids("ids", ids, Input::kContiguous);
  const Input dense_weights("weights", weights, Input::kContiguous);
  Output output("out", out);
  experts_forward(
      experts, *Input("x", x), {*dense_ids, *dense_weights}, *output, view("status", status),
      view("saved", saved),
      *Call(gate_up, kernels, workspace, experts_workspace_bytes(experts, ids.numel(), false)),
      addend ? std::optional(*Input("addend", *addend)) : std::nullopt);
  output.finish();
}

void experts_backward_op(In grad_out, In ids, In weights, In gate_up, In down, Maybe gate_up_bias,
                         Maybe down_bias, Maybe gate_up_a, Maybe gate_up_b, Maybe down_a,
                         Maybe down_b, int64_t hidden, int64_t intermediate, int64_t recipe,
                         double limit, const std::string& kernels, In saved, In grad_x,
                         Maybe grad_weights, Maybe grad_gate_up_a, Maybe grad_gate_up_b,
                         Maybe grad_down_a, Maybe grad_down_b) {
  const Experts experts = experts_of(gate_up, down, gate_up_bias, down_bias, gate_up_a, gate_up_b,
                                     down_a, down_b, hidden, intermediate, recipe, limit);
  const Input dense_ids("ids", ids, Input::kContiguous);
  const Input dense_weights("weights", weights, Input::kContiguous);
  experts_backward(
      experts, *Input("grad_out", grad_out), {*dense_ids, *dense_weights}, view("saved", saved),
      {view("grad_x", grad_x), view("grad_weights", grad_weights),
       lora_of("grad_gate_up_lora", grad_gate_up_a, grad_gate_up_b),
       lora_of("grad_down_lora", grad_down_a, grad_down_b)},
      *Call(gate_up, kernels, std::nullopt, experts_workspace_bytes(experts, ids.numel(), true)));
}

}  // namespace

#define MXFOUR_BLOCK_ARGUMENTS                                                                \
  "Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "           \
  "Tensor? down_bias, Tensor? gate_up_a, Tensor? gate_up_b, Tensor? down_a, Tensor? down_b, " \
  "int hidden, int intermediate, int recipe, float limit, str kernels, "

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "experts_bytes(int cuda_index, int count, int hidden, int intermediate, int gate_up_rank, "
      "int down_rank, int slots) -> int[]");
  m.def("linear_bytes(Tensor weight, int rows, int columns, int rank, int tokens) -> int");
  m.def(
      "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? a, Tensor? b, int rows, int columns, "
      "bool backward, str kernels, Tensor(a!) out, Tensor(b!)? workspace) -> ()");
  m.def("experts(Tensor x, " MXFOUR_BLOCK_ARGUMENTS
        "Tensor(a!) status, Tensor(b!) out, Tensor(c!)? saved, Tensor(d!)? workspace, "
        "Tensor? addend) -> ()");
  m.def("experts_backward(Tensor grad_out, " MXFOUR_BLOCK_ARGUMENTS
        "Tensor saved, Tensor(a!) grad_x, Tensor(b!)? grad_weights, "
        "Tensor(c!)? grad_gate_up_a, Tensor(d!)? grad_gate_up_b, Tensor(e!)? grad_down_a, "
        "Tensor(f!)? grad_down_b) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("experts_bytes", TORCH_BOX(&experts_bytes_op));
  m.impl("linear_bytes", TORCH_BOX(&linear_bytes_op));
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("experts", TORCH_BOX(&experts_op));
  m.impl("experts_backward", TORCH_BOX(&experts_backward_op));
}

}  // namespace mxfour::binding
