// The attention on its own as torch.ops.mxfour_native. Its tensors come contiguous.
#include <torch/csrc/stable/library.h>

#include "objects.h"

namespace mxfour::binding {
namespace {

struct Plan {
  AttentionSizes sizes;
  TorchTensor words;
  int64_t pages;
};

/// `pages` (int32, on the host) has a row for each sequence, which may be empty.
int64_t plan_op(In cache, int64_t heads, int64_t window, const std::vector<int64_t>& starts,
                const std::vector<int64_t>& counts, In pages) {
  const Tensor site = view("cache", cache);
  const std::span<const int32_t> numbers = host_words("pages", pages);
  std::vector<Extent> batch;
  for (size_t i = 0; i < starts.size(); ++i) {
    const size_t each = numbers.size() / starts.size();
    batch.push_back(
        {saturated(starts[i]), saturated(counts.at(i)), numbers.subspan(i * each, each)});
  }
  const AttentionPlan plan =
      plan_attention({saturated(heads), saturated(site.shape[1]),
                      saturated(site.shape[3] / kPageTokens), saturated(window)},
                     site.device, batch, saturated(site.shape[0]));
  return keep(
      std::make_shared<const Plan>(Plan{plan.sizes, words_like(cache, plan.words), site.shape[0]}));
}

void attend_op(int64_t number, In qkv, In cache, In turns, double scale, Maybe sinks,
               Maybe query_gain, Maybe key_gain, const std::string& kernels, In out) {
  const auto plan = find<const Plan>(number);
  if (cache.size(0) != plan->pages) fail("attention", "the plan is for another cache");
  attend(view("qkv", qkv),
         {view("cache", cache), view("turns", turns), static_cast<float>(scale),
          view("sinks", sinks), view("query_gain", query_gain), view("key_gain", key_gain)},
         plan->sizes, view("words", plan->words), view("out", out),
         *Call(qkv, kernels, std::nullopt, attention_workspace_bytes(plan->sizes)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "plan_attention(Tensor cache, int heads, int window, int[] starts, int[] counts, Tensor "
      "pages) -> int");
  m.def(
      "attend(int plan, Tensor qkv, Tensor(a!) cache, Tensor turns, float scale, Tensor? sinks, "
      "Tensor? query_gain, Tensor? key_gain, str kernels, Tensor(b!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("plan_attention", TORCH_BOX(&plan_op));
  m.impl("attend", TORCH_BOX(&attend_op));
}

}  // namespace mxfour::binding
