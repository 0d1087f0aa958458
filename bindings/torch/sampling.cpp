// The sampler on its own as torch.ops.mxfour_native, for models that the engine does not run.
#include <torch/csrc/stable/library.h>

#include "convert.h"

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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "sample(Tensor logits, float temperature, int top_k, float top_p, float min_p, int[] seeds, "
      "int[] positions, Tensor(a!) scored) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("sample", TORCH_BOX(&sample_op));
}

}  // namespace mxfour::binding
