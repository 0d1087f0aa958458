// DeepSeek-V4's attention on its own as torch.ops.mxfour_native. Its tensors come contiguous.
#include <torch/csrc/stable/library.h>

#include "objects.h"

namespace mxfour::binding {
namespace {

using Tensors = std::vector<TorchTensor>;

struct Plan {
  SparseSizes sizes;
  TorchTensor words;
  std::vector<int> lengths;
};

/// `shape` has SparseShape's fields.
SparseShape shape_of(const std::vector<int64_t>& shape) {
  const std::vector<int> own = saturated(shape);
  return {own.at(0), own.at(1), own.at(2), own.at(3), own.at(4), own.at(5) != 0};
}

std::vector<int64_t> page_bytes_op(const std::vector<int64_t>& shape, int64_t ratio) {
  const auto [full, windowed] = sparse_page_bytes(shape_of(shape), saturated(ratio));
  return {full, windowed};
}

/// `pages` (int32, on the host) has a row for each sequence, which may be empty. It serves both
/// kinds, of which the cache has `count` each.
int64_t plan_op(In like, const std::vector<int64_t>& shape, const std::vector<int64_t>& starts,
                const std::vector<int64_t>& counts, In pages, int64_t count) {
  const std::span<const int32_t> numbers = host_words("pages", pages);
  std::vector<SparseExtent> batch;
  for (size_t i = 0; i < starts.size(); ++i) {
    const size_t each = numbers.size() / starts.size();
    const std::span<const int32_t> own = numbers.subspan(i * each, each);
    batch.push_back({saturated(starts[i]), saturated(counts.at(i)), own, own});
  }
  const SparsePlan plan = plan_sparse(shape_of(shape), view("like", like).device, batch,
                                      {saturated(count), saturated(count)});
  return keep(std::make_shared<const Plan>(
      Plan{plan.sizes, words_like(like, plan.words), saturated(counts)}));
}

/// `weights` and `rows` have the tensors of the two structs in their order, and an empty one for
/// any that is absent. With `grads`, this is the backward pass.
void attend_op(int64_t number, int64_t ratio, const std::vector<double>& frequencies,
               const Tensors& weights, const Tensors& rows, const Tensors& grads,
               const std::string& kernels) {
  const auto plan = find<const Plan>(number);
  const auto maybe = [](const Tensors& all, int index) {
    const Tensor found = view("a tensor", all.at(index));
    return found.size() == 0 ? std::nullopt : std::optional(found);
  };
  const auto at = [](const Tensors& all, int index) { return view("a tensor", all.at(index)); };
  const auto compressor = [&](int index) -> std::optional<Compressor> {
    if (!maybe(weights, index)) return std::nullopt;
    return Compressor{at(weights, index), at(weights, index + 1)};
  };
  SparseAttention layer{.ratio = saturated(ratio),
                        .key_gain = at(weights, 0),
                        .sinks = at(weights, 1),
                        .compressor = compressor(2),
                        .indexer = compressor(4),
                        .full = at(weights, 6),
                        .windowed = at(weights, 7)};
  for (int i = 0; i < kTurnedPairs; ++i)
    layer.frequencies[i] = static_cast<float>(frequencies.at(i));
  const SparseRows own{view("words", plan->words),
                       at(rows, 0),
                       at(rows, 1),
                       at(rows, 2),
                       maybe(rows, 3),
                       maybe(rows, 4),
                       maybe(rows, 5),
                       maybe(rows, 6),
                       maybe(rows, 7),
                       maybe(rows, 8)};
  if (grads.empty()) {
    Call call(rows[0], kernels, std::nullopt, sparse_workspace_bytes(plan->sizes));
    sparse_store(layer, plan->sizes, own, *call);
    return sparse_attend(layer, plan->sizes, own, *call);
  }
  sparse_backward(layer, plan->sizes, own, plan->lengths,
                  {at(grads, 0), at(grads, 1), maybe(grads, 2)},
                  *Call(rows[0], kernels, std::nullopt,
                        sparse_backward_workspace_bytes(plan->sizes, layer.ratio, plan->lengths)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def("sparse_page_bytes(int[] shape, int ratio) -> int[]");
  m.def(
      "plan_sparse(Tensor like, int[] shape, int[] starts, int[] counts, Tensor pages, int count) "
      "-> int");
  m.def(
      "sparse_attend(int plan, int ratio, float[] frequencies, Tensor(a!)[] weights, "
      "Tensor(b!)[] rows, Tensor(c!)[] grads, str kernels) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("sparse_page_bytes", TORCH_BOX(&page_bytes_op));
  m.impl("plan_sparse", TORCH_BOX(&plan_op));
  m.impl("sparse_attend", TORCH_BOX(&attend_op));
}

}  // namespace mxfour::binding
