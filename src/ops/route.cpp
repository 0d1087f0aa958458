#include "mxfour/rows.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

void run(const Tensor& logits, const Router& router, const Tensor& ids, const Tensor& weights,
         const Tensor* grad_logits, const Context& context) {
  const Arguments arguments("route", logits.device);
  arguments.expect("logits", logits, {DType::kBFloat16, DType::kFloat32}, {kAny, kAny});
  const int64_t tokens = logits.shape[0];
  const int64_t experts = logits.shape[1];
  const int64_t top_k = ids.shape[1];
  arguments.at_most("the number of tokens", tokens, kMaxSlots);
  arguments.at_most("the number of experts", experts, kMaxSide);
  if (top_k < 1 || top_k > experts)
    fail("route", "top_k must be from 1 to ", experts, ", got ", top_k);
  const auto values = [&](std::string_view name, const Tensor& tensor, int64_t columns) {
    return arguments.dense(name, tensor, {logits.dtype}, {tokens, columns});
  };
  if (grad_logits != nullptr) {
    arguments.expect("grad_logits", *grad_logits, {logits.dtype, DType::kBFloat16},
                     {tokens, experts});
    if (!grad_logits->is_contiguous() && !grad_logits->has_aligned_rows())
      fail("route", "grad_logits must be contiguous, or have aligned rows that are");
  }
  const bool widens = weights.dtype == DType::kFloat32;
  const RouteProblem problem{
      .tokens = static_cast<int>(tokens),
      .experts = static_cast<int>(experts),
      .top_k = static_cast<int>(top_k),
      .is_f32 = logits.dtype == DType::kFloat32,
      .weights_are_f32 = weights.dtype == DType::kFloat32,
      .scoring = router.scoring,
      .chooses = router.chooses && grad_logits == nullptr,
      .scale = router.scale,
      .bias = arguments.floats("bias", router.bias, {experts}),
      .logits = values("logits", logits, experts),
      .ids = arguments.dense<int32_t>("ids", ids, {DType::kInt32}, {tokens, top_k}),
      .weights = widens ? arguments.floats("weights", weights, {tokens, top_k})
                        : values("weights", weights, top_k),
      .grad_logits = grad_logits == nullptr ? nullptr : grad_logits->data,
      .grad_stride = grad_logits == nullptr ? 0 : grad_logits->strides[0],
      .grad_is_f32 = grad_logits != nullptr && grad_logits->dtype == DType::kFloat32};
  arguments.run(arguments.backend().route, problem, tokens, context);
}

}  // namespace

void route(const Tensor& logits, const Router& router, const Tensor& ids, const Tensor& weights,
           const Context& context) {
  run(logits, router, ids, weights, nullptr, context);
}

void route_backward(const Tensor& logits, const Router& router, const Tensor& ids,
                    const Tensor& grad_weights, const Tensor& grad_logits, const Context& context) {
  run(logits, router, ids, grad_weights, &grad_logits, context);
}

}  // namespace mxfour
