// The norm, the rotation and the router as torch.ops.mxfour_native. Their tensors come contiguous.
#include "mxfour/rows.h"

#include <torch/csrc/stable/library.h>

#include "convert.h"

namespace mxfour::binding {
namespace {

Norm norm_of(Maybe gain, double eps) { return {view("gain", gain), static_cast<float>(eps)}; }

void norm_op(In x, Maybe gain, double eps, In out) {
  rms_norm(view("x", x), norm_of(gain, eps), view("out", out), *Call(x));
}

void norm_backward_op(In x, Maybe gain, double eps, In grad_out, In grad_x) {
  rms_norm_backward(view("x", x), norm_of(gain, eps), view("grad_out", grad_out),
                    view("grad_x", grad_x), *Call(x));
}

void rope_op(In x, In positions, In frequencies, double amplitude, bool halves, bool inverse,
             In out) {
  rope(view("x", x),
       {view("positions", positions), view("frequencies", frequencies),
        static_cast<float>(amplitude), halves, inverse},
       view("out", out), *Call(x));
}

Router router_of(bool softmax, double scale) {
  return {softmax ? Scoring::kSoftmax : Scoring::kSqrtSoftplus, static_cast<float>(scale)};
}

void route_op(In logits, bool softmax, double scale, Maybe bias, bool chooses, In ids, In weights) {
  Router router = router_of(softmax, scale);
  router.bias = view("bias", bias);
  router.chooses = chooses;
  route(view("logits", logits), router, view("ids", ids), view("weights", weights), *Call(logits));
}

void route_backward_op(In logits, bool softmax, double scale, In ids, In grad_weights,
                       In grad_logits) {
  route_backward(view("logits", logits), router_of(softmax, scale), view("ids", ids),
                 view("grad_weights", grad_weights), view("grad_logits", grad_logits),
                 *Call(logits));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("rms_norm(Tensor x, Tensor? gain, float eps, Tensor(a!) out) -> ()");
  m.def(
      "rms_norm_backward(Tensor x, Tensor? gain, float eps, Tensor grad_out, Tensor(a!) grad_x) "
      "-> ()");
  m.def(
      "rope(Tensor x, Tensor positions, Tensor frequencies, float amplitude, bool halves, "
      "bool inverse, Tensor(a!) out) -> ()");
  m.def(
      "route(Tensor logits, bool softmax, float scale, Tensor? bias, bool chooses, Tensor(a!) ids, "
      "Tensor(b!) weights) -> ()");
  m.def(
      "route_backward(Tensor logits, bool softmax, float scale, Tensor ids, Tensor grad_weights, "
      "Tensor(a!) grad_logits) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("rms_norm", TORCH_BOX(&norm_op));
  m.impl("rms_norm_backward", TORCH_BOX(&norm_backward_op));
  m.impl("rope", TORCH_BOX(&rope_op));
  m.impl("route", TORCH_BOX(&route_op));
  m.impl("route_backward", TORCH_BOX(&route_backward_op));
}

}  // namespace mxfour::binding
