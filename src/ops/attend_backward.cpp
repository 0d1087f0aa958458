#include <algorithm>

#include "core/words.h"
#include "ops/attention_arguments.h"

namespace mxfour {

AttentionBackwardPlan plan_attention_backward(const AttentionShape& shape, Device device,
                                              std::span<const int> lengths) {
  std::ignore = plan_attention(shape, device, {}, 0);
  const int group = shape.heads / shape.kv_heads;
  AttentionBackwardPlan plan{{shape, device}, {}};
  AttentionBackwardSizes& sizes = plan.sizes;
  std::array<std::vector<std::pair<int, GradientItem>>, 2> items;  // each with its work
  for (const int count : lengths) {
    if (count < 1) fail("attention", "a sequence must have tokens, got ", count);
    Arguments("attention")
        .at_most("tokens times heads to a key", (int64_t{sizes.tokens} + count) * group,
                 INT_MAX / 4);
    const int tiles[] = {ceil_div(count * group, kTileRows), ceil_div(count, kTileRows)};
    for (const Side side : {kQueries, kKeys}) {
      const SideOfText text(side, group, count, shape.window == 0 ? INT_MAX : shape.window);
      for (int first = 0; first < tiles[side]; first += kItemTiles) {
        const SideOfText::Meetings meetings = text.meetings(first, kItemTiles);
        items.at(side).push_back(
            {meetings.end - meetings.first,
             {sizes.tokens, count, {sizes.tiles, sizes.tiles + tiles[kQueries]}, first, {}}});
      }
    }
    sizes.tokens += count;
    sizes.tiles += tiles[kQueries] + tiles[kKeys];
  }
  for (const Side side : {kQueries, kKeys}) {  // the longest work starts first
    std::ranges::stable_sort(items.at(side), std::greater{}, &std::pair<int, GradientItem>::first);
    sizes.items.at(side) = static_cast<int>(items.at(side).size());
    for (const auto& [work, item] : items.at(side)) append_words(plan.words, std::span(&item, 1));
  }
  return plan;
}

int64_t attention_backward_workspace_bytes(const AttentionBackwardSizes& sizes) {
  return int64_t{sizes.tiles} * sizes.shape.kv_heads * GradientTile::bytes(sizes.shape.size);
}

void attend_backward(const Tensor& qkv, const Attention& attention,
                     const AttentionBackwardSizes& sizes, const Tensor& words, const Tensor& out,
                     const Tensor& grad_out, const Tensor& grad_qkv, const Context& context) {
  const Arguments arguments("attention", sizes.device);
  const auto [heads, kv_heads, size, window] = sizes.shape;
  const auto [queries, keys] = sizes.items;
  if (!attention.log_totals) fail("attention", "the backward pass needs log_totals");
  const Context resolved = arguments.resolve(context, attention_backward_workspace_bytes(sizes));
  const AttentionGradientProblem problem{
      .forward = checked(arguments, qkv, attention, {sizes.shape, sizes.device, sizes.tokens}, out),
      .slope = attention.scale,
      .items = {queries, keys},
      .plan = arguments.aligned<GradientItem>(
          "words", words, DType::kInt32, {(queries + keys) * int64_t{sizeof(GradientItem) / 4}}),
      .grad_out = arguments.aligned<Bf16>("grad_out", grad_out, DType::kBFloat16,
                                          {sizes.tokens, heads, size}),
      .grad_qkv = arguments.aligned<Bf16>("grad_qkv", grad_qkv, DType::kBFloat16,
                                          {sizes.tokens, heads + 2 * kv_heads, size}),
      .tiles = resolved.workspace.data()};
  if (sizes.tokens > 0) arguments.backend().attend_backward(problem, sizes.device, resolved);
}

}  // namespace mxfour
