// Cuts a ragged batch into the attention's work items.
#include <algorithm>
#include <bit>

#include "core/attention_problem.h"
#include "core/words.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kOp = "attention";

/// Bounds the workspace. A step that finds no room folds its spans in one block.
constexpr int kMaxAttentionPartials = 1024;

void check(const AttentionShape& shape) {
  if (shape.size != 32 && shape.size != 64 && shape.size != 128)
    fail(kOp, "a head's size must be 32, 64 or 128, got ", shape.size);
  if (shape.kv_heads < 1 || shape.heads < 1 || shape.heads > 1024 ||
      shape.heads % shape.kv_heads != 0) {
    fail(kOp, "there must be up to 1024 heads, a multiple of the KV heads; got ", shape.heads,
         " and ", shape.kv_heads);
  }
  if (shape.window < 0) fail(kOp, "window must be at least 0, got ", shape.window);
}

/// Few enough sizes that graphs get reused, and at most half more than `count`.
int coarsely(int count) {
  return round_up(count, std::max(1U, std::bit_floor(static_cast<unsigned>(count)) / 2));
}

class Planner {
 public:
  Planner(const AttentionShape& shape, Device device, int cache_pages)
      : sizes_{shape, device}, cache_pages_(cache_pages) {}

  void add(const Extent& extent) {
    if (extent.count < 1 || extent.start < 0 || extent.count > kMaxPosition - extent.start) {
      fail(kOp, "a sequence must have tokens, at positions from 0 to ", kMaxPosition, "; got ",
           extent.count, " from ", extent.start);
    }
    const int pages = add_pages(extent);
    const int group = sizes_.shape.heads / sizes_.shape.kv_heads;
    Arguments(kOp).at_most("tokens times heads to a key",
                           (int64_t{sizes_.tokens} + extent.count) * group, INT_MAX / 2);
    const bool has_steps = sizes_.device.is_cuda() && group <= kStepRows && !extent.pages.empty();
    if (extent.role != Role::kText && (extent.count > kMaxDraftRows || extent.pages.empty()))
      fail(kOp, "a draft or a block needs pages, and at most ", kMaxDraftRows, " tokens");
    if (extent.role == Role::kBlock && sizes_.device.is_cuda() && !has_steps)
      fail(kOp, "on a GPU a block may have ", kStepRows, " heads to a key, got ", group);
    if (has_steps && (extent.count == 1 || extent.role != Role::kText)) {
      add_as_steps(extent, pages);
    } else {
      add_as_chunks(extent, pages, group);
    }
    sizes_.tokens += extent.count;
  }

  AttentionPlan finish(int tokens) {
    // The longest work starts first.
    const int group = sizes_.shape.heads / sizes_.shape.kv_heads;
    std::ranges::stable_sort(steps_, std::greater{},
                             [](const Step& step) { return step.last_key - step.first_key; });
    std::ranges::stable_sort(chunks_, std::greater{}, [&](const Chunk& chunk) {
      return chunk.position + chunk.end_row / group - first_key(chunk.position);
    });
    const AttentionHeader header{
        static_cast<int>(steps_.size()), static_cast<int>(chunks_.size()), {}};
    sizes_.tokens = std::max(sizes_.tokens, tokens);
    sizes_.steps = coarsely(header.steps);
    sizes_.chunks = header.chunks;
    sizes_.partials = sizes_.partials == 0 ? 0 : std::min(sizes_.steps, kMaxAttentionPartials);
    steps_.resize(sizes_.steps);

    const int rest = static_cast<int>(
        (sizeof header + steps_.size() * sizeof(Step) + chunks_.size() * sizeof(Chunk)) / 4);
    for (Step& step : steps_) step.pages += rest, step.counters += rest;
    for (Chunk& chunk : chunks_) chunk.pages += rest;
    AttentionPlan plan{sizes_, {}};
    plan.words.reserve(rest + rest_.size());
    append_words(plan.words, std::span(&header, 1));
    append_words(plan.words, std::span(steps_));
    append_words(plan.words, std::span(chunks_));
    append_words(plan.words, std::span(rest_));
    return plan;
  }

 private:
  void add_as_steps(const Extent& extent, int pages) {
    const bool is_block = extent.role == Role::kBlock;
    const int last = extent.count - 1;
    for (int i = 0; i <= last; ++i) {
      const int seen = is_block ? last : i;
      add_steps({.token = sizes_.tokens + i,
                 .position = extent.start + seen,
                 .pages = pages,
                 .fresh = seen + 1,
                 .last_token = sizes_.tokens + seen,
                 .stores = i == last && !is_block ? 1 : 0});
    }
  }

  void add_as_chunks(const Extent& extent, int pages, int group) {
    const int most = sizes_.device.is_cuda() ? kGpuChunkRows : kHostChunkRows;
    const int reach = extent.role == Role::kBlock ? extent.start + extent.count - 1 : 0;
    for (int row = 0; row < extent.count * group; row += most) {
      const int rows = std::min(most, extent.count * group - row);
      chunks_.push_back({sizes_.tokens + row / group, extent.start + row / group, row % group,
                         row % group + rows, pages, row + rows == extent.count * group ? 1 : 0,
                         reach, 0});
    }
  }

  [[nodiscard]] int first_key(int position) const {
    return sizes_.shape.window == 0 ? 0 : std::max(0, position - sizes_.shape.window + 1);
  }

  /// Returns where page 0 is, or would be.
  int add_pages(const Extent& extent) {
    const int first = first_key(extent.start) / kPageTokens;
    const int end = ceil_div(extent.start + extent.count, kPageTokens);
    const int at = static_cast<int>(rest_.size()) - first;
    if (extent.pages.empty() && extent.start == 0) {
      for (int i = 0; i < end; ++i) rest_.push_back(~sizes_.own_pages++);
      return at;
    }
    if (std::ssize(extent.pages) < end) {
      fail(kOp, extent.start + extent.count, " positions need ", end, " pages, got ",
           extent.pages.size());
    }
    for (const int32_t page : extent.pages.subspan(first, end - first)) {
      if (page < 0 || page >= cache_pages_)
        fail(kOp, "the cache has ", cache_pages_, " pages, and none is ", page);
      rest_.push_back(page);
    }
    return at;
  }

  /// Fills in its keys and its parts.
  void add_steps(Step step) {
    const int position = step.position;
    const int first = first_key(position);
    const int parts = position / kSpanKeys - first / kSpanKeys + 1;
    const bool has_spans = sizes_.shape.window == 0 || sizes_.shape.window > kSpanKeys;
    step.first_key = first;
    step.last_key = position;
    step.parts = 1;
    if (!has_spans || parts == 1 || sizes_.partials + parts > kMaxAttentionPartials)
      return steps_.push_back(step);
    step.parts = parts;
    step.partial = sizes_.partials;
    step.counters = static_cast<int>(rest_.size());
    for (int key = first / kSpanKeys * kSpanKeys; key <= position; key += kSpanKeys) {
      step.first_key = std::max(key, first);
      step.last_key = std::min(key + kSpanKeys - 1, position);
      steps_.push_back(step);
    }
    sizes_.partials += parts;
    rest_.resize(rest_.size() + sizes_.shape.kv_heads);
  }

  AttentionSizes sizes_;
  int cache_pages_;
  std::vector<Step> steps_;
  std::vector<Chunk> chunks_;
  std::vector<int32_t> rest_;  // page numbers and counters
};

}  // namespace

AttentionPlan plan_attention(const AttentionShape& shape, Device device,
                             std::span<const Extent> batch, int cache_pages, int tokens) {
  check(shape);
  Planner planner(shape, device, cache_pages);
  for (const Extent& extent : batch) planner.add(extent);
  return planner.finish(tokens);
}

}  // namespace mxfour
