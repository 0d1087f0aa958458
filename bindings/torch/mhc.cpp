// The hyper-connections as torch.ops.mxfour_native. Their tensors come contiguous.
#include "mxfour/mhc.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "convert.h"

namespace mxfour::binding {
namespace {

MhcSite site_of(In scale, In base, In mixes, int64_t iterations, double norm_eps, double eps) {
  return {view("scale", scale),
          view("base", base),
          view("mixes", mixes),
          static_cast<int>(std::clamp<int64_t>(iterations, INT32_MIN, INT32_MAX)),
          static_cast<float>(norm_eps),
          static_cast<float>(eps)};
}

MhcGates gates_of(In pre, Maybe post, Maybe comb) {
  return {view("pre", pre), view("post", post), view("comb", comb)};
}

int64_t slices_op(int64_t cuda_index, int64_t columns) {
  return mhc_slices(device_at(cuda_index), columns);
}

void project_op(In x, In fn, In sums) {
  mhc_project(view("x", x), {view("fn", fn), view("sums", sums)}, *Call(x));
}

void mix_op(In x, In sums, In scale, In base, In mixes, int64_t iterations, double norm_eps,
            double eps, In pre, Maybe post, Maybe comb, Maybe sum, Maybe given_pre, Maybe gain,
            Maybe normed) {
  mhc_mix(view("x", x), view("sums", sums), site_of(scale, base, mixes, iterations, norm_eps, eps),
          gates_of(pre, post, comb),
          {view("sum", sum), view("pre", given_pre), view("gain", gain), view("normed", normed)},
          *Call(x));
}

void mix_backward_op(In x, In scale, In base, In mixes, int64_t iterations, double norm_eps,
                     double eps, In pre, Maybe post, Maybe comb, In grad_mixes, In terms) {
  mhc_mix_backward(view("x", x), site_of(scale, base, mixes, iterations, norm_eps, eps),
                   gates_of(pre, post, comb), view("grad_mixes", grad_mixes), view("terms", terms),
                   *Call(x));
}

int64_t fn_parts_op(In x, In fn, Maybe grad_sum, Maybe addend) {
  return mhc_fn_parts(view("x", x), view("fn", fn),
                      {.grad_sum = view("grad_sum", grad_sum), .addend = view("addend", addend)});
}

void input_gradient_op(In x, In fn, In grad_mixes, Maybe pre, Maybe grad_sum, Maybe addend,
                       In grad_x, Maybe fn_parts) {
  mhc_input_gradient(view("x", x), view("fn", fn), view("grad_mixes", grad_mixes),
                     {view("pre", pre), view("grad_sum", grad_sum), view("addend", addend)},
                     view("grad_x", grad_x), *Call(x), view("fn_parts", fn_parts));
}

MhcBlend blend_of(Maybe x, Maybe comb, Maybe y, Maybe post) {
  return {view("x", x), view("comb", comb), view("y", y), view("post", post)};
}

void blend_op(In x, In comb, Maybe y, Maybe post, In out, Maybe fn, Maybe sums) {
  std::optional<MhcProjection> next;
  if (fn && sums) next = {view("fn", *fn), view("sums", *sums)};
  mhc_blend(blend_of(x, comb, y, post), view("out", out), next, *Call(x));
}

void blend_backward_op(In x, In comb, Maybe y, Maybe post, In grad_out, Maybe grad_x,
                       Maybe grad_comb, Maybe grad_y, Maybe grad_post) {
  mhc_blend_backward(blend_of(x, comb, y, post), view("grad_out", grad_out),
                     blend_of(grad_x, grad_comb, grad_y, grad_post), *Call(x));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("mhc_slices(int cuda_index, int columns) -> int");
  m.def("mhc_project(Tensor x, Tensor fn, Tensor(a!) sums) -> ()");
  m.def(
      "mhc_mix(Tensor x, Tensor sums, Tensor scale, Tensor base, Tensor(a!) mixes, int iterations, "
      "float norm_eps, float eps, Tensor(b!) pre, Tensor(c!)? post, Tensor(d!)? comb, "
      "Tensor(e!)? sum, Tensor? given_pre, Tensor? gain, Tensor(f!)? normed) -> ()");
  m.def(
      "mhc_mix_backward(Tensor x, Tensor scale, Tensor base, Tensor mixes, int iterations, "
      "float norm_eps, float eps, Tensor pre, Tensor? post, Tensor? comb, Tensor(a!) grad_mixes, "
      "Tensor(b!) terms) -> ()");
  m.def("mhc_fn_parts(Tensor x, Tensor fn, Tensor? grad_sum, Tensor? addend) -> int");
  m.def(
      "mhc_input_gradient(Tensor x, Tensor fn, Tensor grad_mixes, Tensor? pre, Tensor? grad_sum, "
      "Tensor? addend, Tensor(a!) grad_x, Tensor(b!)? fn_parts) -> ()");
  m.def(
      "mhc_blend(Tensor x, Tensor comb, Tensor? y, Tensor? post, Tensor(a!) out, Tensor? fn, "
      "Tensor(b!)? sums) -> ()");
  m.def(
      "mhc_blend_backward(Tensor x, Tensor comb, Tensor? y, Tensor? post, Tensor grad_out, "
      "Tensor(a!)? grad_x, Tensor(b!)? grad_comb, Tensor(c!)? grad_y, Tensor(d!)? grad_post) -> "
      "()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("mhc_slices", TORCH_BOX(&slices_op));
  m.impl("mhc_project", TORCH_BOX(&project_op));
  m.impl("mhc_mix", TORCH_BOX(&mix_op));
  m.impl("mhc_mix_backward", TORCH_BOX(&mix_backward_op));
  m.impl("mhc_fn_parts", TORCH_BOX(&fn_parts_op));
  m.impl("mhc_input_gradient", TORCH_BOX(&input_gradient_op));
  m.impl("mhc_blend", TORCH_BOX(&blend_op));
  m.impl("mhc_blend_backward", TORCH_BOX(&blend_backward_op));
}

}  // namespace mxfour::binding
