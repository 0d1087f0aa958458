// The hyper-connections as torch.ops.mxfour_native. Their tensors come contiguous.
#include "mxfour/mhc.h"

#include <torch/csrc/stable/library.h>

#include "convert.h"

namespace mxfour::binding {
namespace {

Call call_on(In like) { return {like, "", std::nullopt, 0}; }

/// The forward pass if there is an `x`. Otherwise the gates are gradients, and `out` the logits'.
void mix_op(Maybe x, In projected, In scale, In base, In inverse_rms, int64_t iterations,
            double norm_eps, double eps, In pre, Maybe post, Maybe comb, Maybe out) {
  const MhcSite site{view("projected", projected),
                     view("scale", scale),
                     view("base", base),
                     view("inverse_rms", inverse_rms),
                     static_cast<int>(std::clamp<int64_t>(iterations, INT32_MIN, INT32_MAX)),
                     static_cast<float>(norm_eps),
                     static_cast<float>(eps)};
  const MhcGates gates{view("pre", pre), view("post", post), view("comb", comb)};
  if (x) {
    mhc_mix(view("x", *x), site, gates, view("collapsed", out), *call_on(pre));
  } else {
    mhc_mix_backward(site, gates, view("grad_logits", out.value()), *call_on(pre));
  }
}

void input_gradient_op(In x, In fn, In grad_projected, In slope, Maybe pre, Maybe grad_collapsed,
                       In grad_x) {
  mhc_input_gradient(view("x", x), view("fn", fn), view("grad_projected", grad_projected),
                     view("slope", slope), view("pre", pre), view("grad_collapsed", grad_collapsed),
                     view("grad_x", grad_x), *call_on(x));
}

MhcBlend blend_of(Maybe x, Maybe comb, Maybe y, Maybe post) {
  return {view("x", x), view("comb", comb), view("y", y), view("post", post)};
}

void blend_op(In x, In comb, Maybe y, Maybe post, In out) {
  mhc_blend(blend_of(x, comb, y, post), view("out", out), *call_on(x));
}

void blend_backward_op(In x, In comb, Maybe y, Maybe post, In grad_out, Maybe grad_x,
                       Maybe grad_comb, Maybe grad_y, Maybe grad_post) {
  mhc_blend_backward(blend_of(x, comb, y, post), view("grad_out", grad_out),
                     blend_of(grad_x, grad_comb, grad_y, grad_post), *call_on(x));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "mhc_mix(Tensor? x, Tensor projected, Tensor scale, Tensor base, Tensor(a!) inverse_rms, "
      "int iterations, float norm_eps, float eps, Tensor(b!) pre, Tensor(c!)? post, "
      "Tensor(d!)? comb, Tensor(e!)? out) -> ()");
  m.def(
      "mhc_input_gradient(Tensor x, Tensor fn, Tensor grad_projected, Tensor slope, Tensor? pre, "
      "Tensor? grad_collapsed, Tensor(a!) grad_x) -> ()");
  m.def("mhc_blend(Tensor x, Tensor comb, Tensor? y, Tensor? post, Tensor(a!) out) -> ()");
  m.def(
      "mhc_blend_backward(Tensor x, Tensor comb, Tensor? y, Tensor? post, Tensor grad_out, "
      "Tensor(a!)? grad_x, Tensor(b!)? grad_comb, Tensor(c!)? grad_y, Tensor(d!)? grad_post) -> "
      "()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("mhc_mix", TORCH_BOX(&mix_op));
  m.impl("mhc_input_gradient", TORCH_BOX(&input_gradient_op));
  m.impl("mhc_blend", TORCH_BOX(&blend_op));
  m.impl("mhc_blend_backward", TORCH_BOX(&blend_backward_op));
}

}  // namespace mxfour::binding
