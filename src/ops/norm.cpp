#include "mxfour/rows.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

void run(const Tensor& x, const Norm& norm, const std::optional<Tensor>& branch,
         const std::optional<Tensor>& grad_out, const Tensor& out, const Context& context) {
  const Arguments arguments("rms_norm", x.device);
  void* values = arguments.dense("x", x, {DType::kBFloat16, DType::kFloat32}, {kAny, kAny});
  const int64_t rows = x.shape[0];
  const int64_t columns = x.shape[1];
  arguments.at_most("the number of rows", rows, kMaxSlots);
  arguments.at_most("the length of a row", columns, kMaxSide);
  if (!(norm.eps >= 0)) fail("rms_norm", "eps must be at least 0, got ", norm.eps);
  const auto like_x = [&](std::string_view name, const std::optional<Tensor>& tensor) {
    return tensor ? arguments.dense(name, *tensor, {x.dtype}, {rows, columns}) : nullptr;
  };
  Gain gain{.rounds_first = norm.rounds_first && x.dtype == DType::kBFloat16};
  if (norm.gain) {
    gain.data = arguments.dense("gain", *norm.gain, {DType::kBFloat16, DType::kFloat32}, {columns});
    gain.is_bf16 = norm.gain->dtype == DType::kBFloat16;
  }
  const NormProblem problem{.rows = static_cast<int>(rows),
                            .columns = static_cast<int>(columns),
                            .is_f32 = x.dtype == DType::kFloat32,
                            .eps = norm.eps,
                            .branch_scale = norm.branch_scale,
                            .gain = gain,
                            .x = values,
                            .branch = like_x("branch", branch),
                            .sum = values,
                            .grad_out = like_x("grad_out", grad_out),
                            .out = like_x("out", out)};
  arguments.run(arguments.backend().norm, problem, x.size(), context);
}

}  // namespace

void rms_norm(const Tensor& x, const Norm& norm, const Tensor& out, const Context& context,
              const std::optional<Tensor>& branch) {
  run(x, norm, branch, std::nullopt, out, context);
}

void rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& grad_out,
                       const Tensor& grad_x, const Context& context) {
  run(x, norm, std::nullopt, grad_out, grad_x, context);
}

}  // namespace mxfour
