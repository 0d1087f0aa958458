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
                const std::vector<int64_t>& counts, In pages, int64_t role) {
  const Tensor site = view("cache", cache);
  const std::span<const int32_t> numbers = host_words("pages", pages);
  std::vector<Extent> batch;
  for (size_t i = 0; i < starts.size(); ++i) {
    const size_t each = numbers.size() / starts.size();
    batch.push_back({saturated(starts[i]), saturated(counts.at(i)), numbers.subspan(i * each, each),
                     to_enum("role", role, Role::kBlock)});
  }
  const AttentionPlan plan =
      plan_attention({saturated(heads), saturated(site.shape[1]),
                      saturated(site.shape[3] / kPageTokens), saturated(window)},
                     site.device, batch, saturated(site.shape[0]));
  return keep(
      std::make_shared<const Plan>(Plan{plan.sizes, words_like(cache, plan.words), site.shape[0]}));
}

void attend_op(int64_t number, In qkv, In cache, In turns, double scale, Maybe sinks,
               Maybe query_gain, Maybe key_gain, const std::string& kernels, In out,
               Maybe log_totals) {
  const auto plan = find<const Plan>(number);
  if (cache.size(0) != plan->pages) fail("attention", "the plan is for another cache");
  attend(view("qkv", qkv),
         {view("cache", cache), view("turns", turns), static_cast<float>(scale),
          view("sinks", sinks), view("query_gain", query_gain), view("key_gain", key_gain),
          Attention{}.eps, view("log_totals", log_totals)},
         plan->sizes, view("words", plan->words), view("out", out),
         *Call(qkv, kernels, std::nullopt, attention_workspace_bytes(plan->sizes)));
}

struct BackwardPlan {
  AttentionBackwardSizes sizes;
  TorchTensor words;
};

int64_t plan_backward_op(In qkv, int64_t heads, int64_t window,
                         const std::vector<int64_t>& lengths) {
  const Tensor rows = view("qkv", qkv);
  const AttentionBackwardPlan plan =
      plan_attention_backward({saturated(heads), saturated((rows.shape[1] - heads) / 2),
                               saturated(rows.shape[2]), saturated(window)},
                              rows.device, saturated(lengths));
  return keep(
      std::make_shared<const BackwardPlan>(BackwardPlan{plan.sizes, words_like(qkv, plan.words)}));
}

void attend_backward_op(int64_t number, In qkv, In turns, double scale, Maybe query_gain,
                        Maybe key_gain, const std::string& kernels, In out, In log_totals,
                        In grad_out, In grad_qkv) {
  const auto plan = find<const BackwardPlan>(number);
  attend_backward(
      view("qkv", qkv),
      {.cache = {},
       .turns = view("turns", turns),
       .scale = static_cast<float>(scale),
       .query_gain = view("query_gain", query_gain),
       .key_gain = view("key_gain", key_gain),
       .log_totals = view("log_totals", log_totals)},
      plan->sizes, view("words", plan->words), view("out", out), view("grad_out", grad_out),
      view("grad_qkv", grad_qkv),
      *Call(qkv, kernels, std::nullopt, attention_backward_workspace_bytes(plan->sizes)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "plan_attention(Tensor cache, int heads, int window, int[] starts, int[] counts, Tensor "
      "pages, int role=0) -> int");
  m.def(
      "attend(int plan, Tensor qkv, Tensor(a!) cache, Tensor turns, float scale, Tensor? sinks, "
      "Tensor? query_gain, Tensor? key_gain, str kernels, Tensor(b!) out, Tensor(c!)? "
      "log_totals=None) -> ()");
  m.def("plan_attention_backward(Tensor qkv, int heads, int window, int[] lengths) -> int");
  m.def(
      "attend_backward(int plan, Tensor qkv, Tensor turns, float scale, Tensor? query_gain, "
      "Tensor? key_gain, str kernels, Tensor out, Tensor log_totals, Tensor grad_out, Tensor(a!) "
      "grad_qkv) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("plan_attention", TORCH_BOX(&plan_op));
  m.impl("attend", TORCH_BOX(&attend_op));
  m.impl("plan_attention_backward", TORCH_BOX(&plan_backward_op));
  m.impl("attend_backward", TORCH_BOX(&attend_backward_op));
}

}  // namespace mxfour::binding
