#include <algorithm>

#include "core/arena.h"
#include "mxfour/dense.h"
#include "mxfour/head.h"
#include "ops/arguments.h"
#include "ops/views.h"

namespace mxfour {
namespace {

constexpr std::string_view kOp = "score";

struct Workspace {
  int64_t stride;
  float* logits;
  std::span<std::byte> rest;

  Workspace(Arena& arena, const Head& head, int64_t rows, bool with_slopes)
      : stride(round_up(head.weight.shape[0], 4)), logits(arena.take<float>(rows * stride)) {
    const DenseWeight weight{as_one_matrix(head.weight)};
    rest =
        arena.take_bytes(std::max(dense_workspace_bytes(weight, rows, {}),
                                  with_slopes ? dense_backward_workspace_bytes(weight, rows) : 0));
  }
};

}  // namespace

int64_t score_workspace_bytes(const Head& head, int64_t rows, bool with_slopes) {
  Arena arena;
  std::ignore = Workspace(arena, head, rows, with_slopes);
  return arena.used();
}

void score(const Head& head, const Tensor& x, const Tensor& targets, const Scores& scores,
           const Context& context) {
  const Device device = head.weight.device;
  const Arguments arguments(kOp, device);
  std::ignore = arguments.dense("weight", head.weight, {DType::kBFloat16}, {kAny, kAny});
  const auto [vocabulary, hidden] = std::pair(head.weight.shape[0], head.weight.shape[1]);
  const int64_t rows = x.shape[0];
  std::ignore = arguments.dense("x", x, {DType::kBFloat16}, {rows, hidden});
  std::ignore = arguments.floats("slopes", scores.slopes, {rows, hidden});
  if (!(head.temperature > kLeastTemperature) || !std::isfinite(head.temperature))
    fail(kOp, "temperature must be positive, got ", head.temperature);

  const bool has_slopes = scores.slopes.has_value();
  Context inner = arguments.resolve(context, score_workspace_bytes(head, rows, has_slopes));
  Arena arena(inner.workspace.data());
  const Workspace workspace(arena, head, rows, has_slopes);
  inner.workspace = workspace.rest;
  const ScoreProblem problem{
      .rows = static_cast<int>(rows),
      .vocabulary = static_cast<int>(vocabulary),
      .stride = workspace.stride,
      .scale = head.scale,
      .sharpness = 1 / head.temperature,
      .logits = workspace.logits,
      .targets = arguments.dense<int64_t>("targets", targets, {DType::kInt64}, {rows}),
      .log_probs = arguments.floats("log_probs", scores.log_probs, {rows}),
      .figures = reinterpret_cast<Figures*>(arguments.floats("figures", scores.figures, {rows, 4})),
      .has_slopes = has_slopes,
      .of_entropy = has_slopes && scores.of_entropy};
  const auto in_place_of_logits = [&](DType type) {
    const int64_t stride = workspace.stride * 4 / element_bytes(type);
    return in_one_group(
        columns_of(Tensor::dense(workspace.logits, type, {rows, stride}, device), vocabulary));
  };

  const Projection projection{{as_one_matrix(head.weight)}, in_place_of_logits(DType::kFloat32)};
  dense_forward({&projection, 1}, in_one_group(x), {}, inner);
  arguments.run(arguments.backend().score, problem, rows, inner);
  if (scores.slopes) {
    dense_backward(projection.weight, in_place_of_logits(DType::kBFloat16),
                   in_one_group(*scores.slopes), false, inner);
  }
}

}  // namespace mxfour
