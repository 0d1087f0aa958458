// The dense projections as torch.ops.mxfour_native. Their tensors come with aligned rows.
#include "mxfour/dense.h"

#include <torch/csrc/stable/library.h>

#include "convert.h"

namespace mxfour::binding {
namespace {

DenseWeight weight_of(In values, Maybe scales, Maybe compressed, int64_t block) {
  return {view("weight", values), view("scales", scales), static_cast<int>(block),
          view("compressed", compressed)};
}

int64_t compressed_bytes_op(int64_t rows, int64_t columns) {
  return compressed_bytes(rows, columns);
}

bool compress_op(In values, In compressed) {
  return compress(view("values", values), view("compressed", compressed), torch_threads());
}

int64_t dense_bytes_op(In values, int64_t tokens, int64_t qdq) {
  return dense_workspace_bytes({view("weight", values)}, tokens,
                               {.qdq_block = static_cast<int>(qdq)});
}

void dense_op(In x, In values, Maybe scales, Maybe compressed, Maybe bias, Maybe addend, In out,
              Maybe values2, Maybe scales2, Maybe compressed2, Maybe bias2, Maybe addend2,
              Maybe out2, int64_t block, int64_t qdq, bool invariant, const std::string& kernels,
              Maybe workspace) {
  Projection both[2] = {{weight_of(values, scales, compressed, block), view("out", out),
                         view("bias", bias), view("addend", addend)}};
  if (values2 && out2) {
    both[1] = {weight_of(*values2, scales2, compressed2, block), view("out", *out2),
               view("bias", bias2), view("addend", addend2)};
  }
  const Tensor input = view("x", x);
  const DenseOptions options{invariant, static_cast<int>(qdq)};
  Call call(values, kernels, workspace,
            dense_workspace_bytes(both[0].weight, input.shape[0], options));
  dense_forward(std::span(both, values2 ? 2 : 1), input, options, *call);
}

void dense_backward_op(In grad_out, In values, Maybe scales, int64_t block, bool invariant,
                       const std::string& kernels, In grad_x) {
  const DenseWeight weight = weight_of(values, scales, std::nullopt, block);
  const Tensor input = view("grad_out", grad_out);
  dense_backward(
      weight, input, view("grad_x", grad_x), invariant,
      *Call(values, kernels, std::nullopt, dense_backward_workspace_bytes(weight, input.shape[0])));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("compressed_bytes(int rows, int columns) -> int");
  m.def("compress(Tensor values, Tensor(a!) compressed) -> bool");
  m.def("dense_bytes(Tensor values, int tokens, int qdq) -> int");
  m.def(
      "dense(Tensor x, Tensor values, Tensor? scales, Tensor? compressed, Tensor? bias, "
      "Tensor? addend, Tensor(a!) out, Tensor? values2, Tensor? scales2, Tensor? compressed2, "
      "Tensor? bias2, Tensor? addend2, Tensor(b!)? out2, int block, int qdq, bool invariant, "
      "str kernels, Tensor(c!)? workspace) -> ()");
  m.def(
      "dense_backward(Tensor grad_out, Tensor values, Tensor? scales, int block, bool invariant, "
      "str kernels, Tensor(a!) grad_x) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("compressed_bytes", TORCH_BOX(&compressed_bytes_op));
  m.impl("compress", TORCH_BOX(&compress_op));
  m.impl("dense_bytes", TORCH_BOX(&dense_bytes_op));
  m.impl("dense", TORCH_BOX(&dense_op));
  m.impl("dense_backward", TORCH_BOX(&dense_backward_op));
}

}  // namespace mxfour::binding
