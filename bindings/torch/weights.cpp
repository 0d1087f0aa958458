// Packing and preparing weights, and activation quantisation, as torch.ops.mxfour_native.
#include <torch/csrc/stable/library.h>

#include "convert.h"
#include "mxfour/quantize.h"
#include "mxfour/weights.h"

namespace mxfour::binding {
namespace {

Layout layout_of(bool tiled) { return tiled ? Layout::kTiles : Layout::kRows; }

int64_t prepared_bytes_op(int64_t rows, int64_t columns, bool gated, bool tiled) {
  return prepared_bytes({rows, columns, gated}, layout_of(tiled));
}

void validate_op(const std::string& name, In codes, In scales) {
  validate(name, view(name, codes), view(name, scales));
}

void prepare_op(const std::string& name, In codes, In scales, bool gated, bool tiled, In prepared) {
  prepare(name, view(name, codes), view(name, scales), gated, layout_of(tiled),
          view(name, prepared), torch_threads());
}

void restore_op(In prepared, bool gated, bool tiled, In codes, In scales) {
  restore(view("prepared", prepared), gated, layout_of(tiled), view("codes", codes),
          view("scales", scales), torch_threads());
}

void quantize_op(In values, int64_t rule, In codes, In scales) {
  quantize(view("values", values), to_enum("rule", rule, ScaleRule::kCeiling), view("codes", codes),
           view("scales", scales), torch_threads());
}

void dequantize_op(In codes, In scales, In values) {
  dequantize(view("codes", codes), view("scales", scales), view("values", values), torch_threads());
}

void qdq_op(In x, int64_t block, In out) {
  Output output("out", out);
  qdq(*Input("x", x), block, *output, *Call(x));
  output.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("prepared_bytes(int rows, int columns, bool gated, bool tiled) -> int");
  m.def("validate(str name, Tensor codes, Tensor scales) -> ()");
  m.def(
      "prepare(str name, Tensor codes, Tensor scales, bool gated, bool tiled, Tensor(a!) prepared) "
      "-> ()");
  m.def(
      "restore(Tensor prepared, bool gated, bool tiled, Tensor(a!) codes, Tensor(b!) scales) -> "
      "()");
  m.def("quantize(Tensor values, int rule, Tensor(a!) codes, Tensor(b!) scales) -> ()");
  m.def("dequantize(Tensor codes, Tensor scales, Tensor(a!) values) -> ()");
  m.def("qdq(Tensor x, int block, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("prepared_bytes", TORCH_BOX(&prepared_bytes_op));
  m.impl("validate", TORCH_BOX(&validate_op));
  m.impl("prepare", TORCH_BOX(&prepare_op));
  m.impl("restore", TORCH_BOX(&restore_op));
  m.impl("quantize", TORCH_BOX(&quantize_op));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
  m.impl("qdq", TORCH_BOX(&qdq_op));
}

}  // namespace mxfour::binding
