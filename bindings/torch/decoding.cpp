// The cached attention and the sampler as torch.ops.mxfour_native. Their tensors come contiguous.
#include "mxfour/decoding.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "convert.h"

namespace mxfour::binding {
namespace {

CachedAttention attention_of(In cache, In turns, In sinks, int64_t window) {
  return {view("cache", cache), view("turns", turns), view("sinks", sinks),
          static_cast<int>(std::clamp<int64_t>(window, -1, INT32_MAX))};
}

void prompt_op(In qkv, In cache, In turns, In sinks, int64_t window, int64_t start,
               const std::string& kernels, In out) {
  attend_prompt(view("qkv", qkv), attention_of(cache, turns, sinks, window), start,
                view("out", out), *Call(qkv, kernels));
}

void step_op(In qkv, In cache, In turns, In sinks, int64_t window, In positions,
             const std::string& kernels, In out) {
  const CachedAttention attention = attention_of(cache, turns, sinks, window);
  attend_step(view("qkv", qkv), attention, view("positions", positions), view("out", out),
              *Call(qkv, kernels, std::nullopt, attend_step_workspace_bytes(attention)));
}

void sample_op(In logits, In settings, In seeds, In ends, In positions, In tokens, In log_probs) {
  const Tensor values = view("logits", logits);
  sample(values,
         {view("settings", settings), view("seeds", seeds), view("ends", ends),
          view("positions", positions), view("tokens", tokens), view("log_probs", log_probs)},
         *Call(logits, "", std::nullopt, sample_workspace_bytes(values.shape[0], values.shape[1])));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "attend_prompt(Tensor(a!) qkv, Tensor(b!) cache, Tensor turns, Tensor sinks, int window, "
      "int start, str kernels, Tensor(c!) out) -> ()");
  m.def(
      "attend_step(Tensor qkv, Tensor(a!) cache, Tensor turns, Tensor sinks, int window, "
      "Tensor positions, str kernels, Tensor(b!) out) -> ()");
  m.def(
      "sample(Tensor logits, Tensor settings, Tensor seeds, Tensor ends, Tensor(a!) positions, "
      "Tensor(b!) tokens, Tensor(c!) log_probs) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("attend_prompt", TORCH_BOX(&prompt_op));
  m.impl("attend_step", TORCH_BOX(&step_op));
  m.impl("sample", TORCH_BOX(&sample_op));
}

}  // namespace mxfour::binding
