// From a batch to the words that its kernels read.
#include <algorithm>
#include <bit>

#include "model/buffers.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "model";

void check_sequence(const Model& model, const Sequence& sequence) {
  const int64_t count = std::ssize(sequence.tokens);
  if (sequence.outputs < 0 || sequence.outputs > count)
    fail(kWhere, sequence.outputs, " outputs are wanted of ", count, " tokens");
  for (const int32_t token : sequence.tokens) {
    if (token >= model.weights().embedding.shape[0])
      fail(kWhere, "there is no token ", token, " among ", model.weights().embedding.shape[0]);
  }
}

void add_rows(std::vector<BatchSizes::Range>& ranges, int count, const Adapter* adapter) {
  while (count > 0) {
    if (ranges.empty() || ranges.back().adapter != adapter ||
        ranges.back().count == model::kMaxRangeTokens) {
      ranges.push_back({ranges.empty() ? 0 : ranges.back().first + ranges.back().count, 0, adapter,
                        adapter == nullptr ? 0 : adapter->id()});
    }
    const int added = std::min(count, model::kMaxRangeTokens - ranges.back().count);
    ranges.back().count += added;
    count -= added;
  }
}

/// These two fill in the attention's sizes, and return its words.
std::vector<int32_t> plan_kind(const Model& model, Batch batch, LayerKind kind, BatchSizes& sizes) {
  const Architecture& a = model.architecture();
  std::vector<Extent> extents;
  extents.reserve(batch.size());
  for (const Sequence& each : batch)
    extents.push_back(
        {each.start, static_cast<int>(each.tokens.size()), each.pages[kind], each.role});
  AttentionPlan plan =
      plan_attention({a.heads, a.kv_heads, a.head_size, kind == kWindowed ? a.window : 0},
                     model.device(), extents, sizes.pages[kind], sizes.tokens);
  sizes.attention[kind] = plan.sizes;
  return std::move(plan.words);
}

std::vector<int32_t> plan_v4(const Model& model, Batch batch, BatchSizes& sizes) {
  std::vector<SparseExtent> extents;
  extents.reserve(batch.size());
  for (const Sequence& each : batch) {
    extents.push_back({each.start, static_cast<int>(each.tokens.size()), each.pages[kFull],
                       each.pages[kWindowed], each.role, each.trail});
  }
  SparsePlan plan = plan_sparse(model.architecture().v4.value().attention, model.device(), extents,
                                sizes.pages, sizes.tokens);
  sizes.sparse = plan.sizes;
  return std::move(plan.words);
}

}  // namespace

BatchPlan Model::plan(Batch batch, ByKind<int> pages, int rows) const {
  BatchPlan plan;
  BatchSizes& sizes = plan.sizes;
  sizes.pages = pages;
  for (const Sequence& sequence : batch) {
    check_sequence(*this, sequence);
    Arguments(kWhere).at_most("the tokens of a batch", sizes.tokens + std::ssize(sequence.tokens),
                              kMaxPosition);
    sizes.tokens += static_cast<int>(sequence.tokens.size());
    sizes.outputs += sequence.outputs;
    add_rows(sizes.ranges, static_cast<int>(sequence.tokens.size()), sequence.adapter);
  }
  if (sizes.tokens == 0) fail(kWhere, "a batch must have tokens");
  if (sizes.outputs == sizes.tokens && rows > sizes.tokens) {
    add_rows(sizes.ranges, rows - sizes.tokens, batch.back().adapter);
    sizes.outputs = sizes.tokens = rows;
  }

  const auto array = [&](model::TokenWords which) {
    return plan.words.begin() + first_word(which, sizes.tokens);
  };
  plan.words.resize(first_word(model::kTokenArrays, sizes.tokens));
  std::fill_n(array(model::kOnes), sizes.tokens, std::bit_cast<int32_t>(1.0F));
  auto wanted = array(model::kWanted);
  for (int row = 0; const Sequence& sequence : batch) {
    const auto count = static_cast<int>(sequence.tokens.size());
    for (int i = 0; i < count; ++i, ++row) {
      array(model::kTokens)[row] = sequence.tokens[i];
      array(model::kPositions)[row] = sequence.start + i;
      if (i >= count - sequence.outputs) *wanted++ = row;
    }
  }

  for (const LayerKind kind : {kFull, kWindowed}) {
    if (layers_of(kind) == 0) continue;
    std::vector<int32_t> words =
        architecture_.v4 ? plan_v4(*this, batch, sizes) : plan_kind(*this, batch, kind, sizes);
    // Padded, so that what follows seldom moves as the sequences grow.
    words.resize(std::max<size_t>(256, std::bit_ceil(words.size())));
    sizes.attention_words[kind] = static_cast<int>(plan.words.size());
    plan.words.insert(plan.words.end(), words.begin(), words.end());
  }
  sizes.words = static_cast<int>(plan.words.size());
  return plan;
}

}  // namespace mxfour
