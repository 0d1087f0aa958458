// The head's scores as torch.ops.mxfour_native, and the sampler for models that the engine lacks.
#include <torch/csrc/stable/library.h>

#include "convert.h"
#include "mxfour/head.h"

namespace mxfour::binding {
namespace {

void sample_op(In logits, double temperature, int64_t top_k, double top_p, double min_p,
               const std::vector<int64_t>& seeds, const std::vector<int64_t>& positions,
               In scored) {
  const Tensor values = view("logits", logits);
  std::vector<Choice> choices;
  choices.reserve(seeds.size());
  for (size_t i = 0; i < seeds.size(); ++i)
    choices.push_back(
        {sampling_of(temperature, top_k, top_p, min_p, seeds[i]), saturated(positions.at(i))});
  const TorchTensor words = words_like(logits, plan_sampling(choices, values.shape[1]));
  sample(values, 1, view("words", words), view("scored", scored),
         *Call(logits, "", std::nullopt, sample_workspace_bytes(values.shape[0], values.shape[1])));
}

void score_op(In x, In weight, In targets, double scale, double temperature,
              const std::string& kernels, In log_probs, Maybe figures, Maybe slopes,
              bool of_entropy) {
  const Head head{view("weight", weight), static_cast<float>(scale),
                  static_cast<float>(temperature)};
  score(
      head, view("x", x), view("targets", targets),
      {view("log_probs", log_probs), view("figures", figures), view("slopes", slopes), of_entropy},
      *Call(weight, kernels, std::nullopt, score_workspace_bytes(head, x.size(0), !!slopes)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "sample(Tensor logits, float temperature, int top_k, float top_p, float min_p, int[] seeds, "
      "int[] positions, Tensor(a!) scored) -> ()");
  m.def(
      "score(Tensor x, Tensor weight, Tensor targets, float scale, float temperature, str kernels, "
      "Tensor(a!) log_probs, Tensor(b!)? figures, Tensor(c!)? slopes, bool of_entropy) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("sample", TORCH_BOX(&sample_op));
  m.impl("score", TORCH_BOX(&score_op));
}

}  // namespace mxfour::binding
