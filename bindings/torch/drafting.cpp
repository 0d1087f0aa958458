// Block drafters as torch.ops.mxfour_native. Python keeps a drafter's tensors alive.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "core/attention_problem.h"
#include "mxfour/block_drafter.h"
#include "mxfour/loading.h"
#include "named.h"

namespace mxfour::binding {
namespace {

/// The amplitude, and then the frequencies.
std::vector<double> rotation_op(const std::string& config) {
  const Architecture architecture = describe(config);
  std::vector<double> all{architecture.amplitude};
  all.insert(all.end(), architecture.frequencies.begin(), architecture.frequencies.end());
  return all;
}

int64_t new_drafter_op(const std::string& config, int64_t layers, const std::string& names,
                       const std::vector<TorchTensor>& tensors, int64_t rows, int64_t mask,
                       bool predicts_next, const std::vector<int64_t>& taps, double logit_scale,
                       int64_t adapter) {
  const Named own(names, tensors);
  Architecture architecture = describe(config);
  architecture.logit_scale = static_cast<float>(logit_scale);
  BlockWeights weights{saturated(rows),
                       saturated(mask),
                       predicts_next,
                       saturated(taps),
                       own.linear("context"),
                       own["context_gain"],
                       own.linear("keys"),
                       own["key_gains"],
                       {},
                       own.maybe("confidence"),
                       find<const Adapter>(adapter)};
  if (own.maybe("markov")) weights.markov = {own["markov"], own["markov.logits"]};
  return keep(std::make_shared<const BlockDrafter>(std::move(architecture), own.model(layers),
                                                   std::move(weights)));
}

/// One text's draft without an engine, with a cache of its own.
struct Draft {
  std::shared_ptr<const BlockDrafter> drafter;
  DraftSizes sizes;
  TorchTensor context_words;
  TorchTensor words;
  TorchTensor cache;
};

/// The anchor is at `position`, and the `count` positions before it get taps. It shares the cache
/// of an `earlier` plan for the same position, if that is not 0.
int64_t plan_op(int64_t number, In like, int64_t token, int64_t position, int64_t count,
                double temperature, int64_t top_k, double top_p, int64_t seed, int64_t earlier) {
  const auto drafter = find<const BlockDrafter>(number);
  if (count < 0 || count > position || position > kMaxPosition)
    fail("drafter", "there are not ", count, " positions before ", position);
  const auto pages = static_cast<int>((position + kMaxDraftRows) / kPageTokens + 1);
  std::vector<int32_t> numbers(pages);
  std::iota(numbers.begin(), numbers.end(), 0);
  const std::vector<int32_t> unread(count);
  const Sequence text{unread, saturated(position - count), {numbers, numbers}};
  const Anchor anchor{saturated(token),
                      numbers,
                      {sampling_of(temperature, top_k, top_p, 0, seed), saturated(position)}};
  const DraftPlan plan = drafter->plan({&anchor, 1}, pages);
  return keep(std::make_shared<const Draft>(
      Draft{drafter, plan.sizes, words_like(like, drafter->plan_context({&text, 1}, pages)),
            words_like(like, plan.words),
            earlier != 0 ? find<const Draft>(earlier)->cache
                         : torch::stable::new_empty(like, {pages * drafter->page_bytes()},
                                                    torch::headeronly::ScalarType::Byte)}));
}

void draft_op(int64_t number, In tapped, const std::string& kernels, In logits, In guesses) {
  const auto plan = find<const Draft>(number);
  const BlockDrafter& drafter = *plan->drafter;
  const Tensor cache = view("cache", plan->cache);
  Call call(tapped, kernels, std::nullopt,
            std::max(drafter.context_workspace_bytes(saturated(tapped.size(0))),
                     drafter.workspace_bytes(plan->sizes)));
  drafter.remember(view("tapped", tapped), view("words", plan->context_words), cache, *call);
  drafter.draft(
      plan->sizes,
      {view("words", plan->words), cache, view("logits", logits), view("guesses", guesses)}, *call);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("rotation(str config) -> float[]");
  m.def(
      "new_drafter(str config, int layers, str names, Tensor[] tensors, int rows, int mask, "
      "bool predicts_next, int[] taps, float logit_scale, int adapter) -> int");
  m.def(
      "plan_draft(int drafter, Tensor like, int token, int position, int count, "
      "float temperature, int top_k, float top_p, int seed, int earlier=0) -> int");
  m.def("draft(int plan, Tensor tapped, str kernels, Tensor(a!) logits, Tensor(b!) guesses) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("rotation", TORCH_BOX(&rotation_op));
  m.impl("new_drafter", TORCH_BOX(&new_drafter_op));
  m.impl("plan_draft", TORCH_BOX(&plan_op));
  m.impl("draft", TORCH_BOX(&draft_op));
}

}  // namespace mxfour::binding
