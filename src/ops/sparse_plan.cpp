// From a ragged batch to the words that DeepSeek-V4's attention reads.
#include <algorithm>
#include <bit>

#include "core/words.h"
#include "ops/sparse_arguments.h"

namespace mxfour {
namespace {

/// Appends those from `first` to `end`, and returns where page 0 is or would be.
int append_pages(std::vector<int32_t>& numbers, std::span<const int32_t> pages, int first, int end,
                 int limit) {
  if (std::ssize(pages) < end)
    fail(kSparse, "a sequence needs ", end, " pages, got ", pages.size());
  for (const int32_t page : pages.subspan(first, end - first)) {
    if (page < 0 || page >= limit) fail(kSparse, "there is no page ", page, " among ", limit);
    numbers.push_back(page);
  }
  return static_cast<int>(numbers.size()) - end;
}

/// It follows `earlier` tokens, in a batch that begins with `first`.
void check_extent(const SparseExtent& extent, const SparseExtent& first, int64_t earlier,
                  int pages) {
  const auto& [start, count, full, windowed, role, trail] = extent;
  if (start < 0 || count < 0 || count > kMaxPosition - start || count > kMaxPosition - earlier)
    fail(kSparse, "positions, and the tokens of a batch, must be from 0 to ", kMaxPosition);
  if (full.empty() != first.full.empty() || (full.empty() && start > 0))
    fail(kSparse, "either all sequences bring pages, or none does and all start at 0");
  if ((role == Role::kBlock) != (first.role == Role::kBlock))
    fail(kSparse, "blocks share no batch with texts");
  if (trail.resumes >= pages || (trail.first >= 0 && trail.first > pages - count + 1))
    fail(kSparse, "a trail must lie within the ", pages, " windowed pages");
}

/// A copy of `row` for each token, and a piece for each page.
void append_rows(sparse::Row row, const SparseExtent& extent, std::vector<sparse::Row>& rows,
                 std::vector<sparse::Piece>& pieces) {
  const Trail& trail = extent.trail;
  for (row.position = extent.start; row.position < row.end; ++row.position) {
    if (row.position == extent.start || row.position % kPageTokens == 0) {
      const int first = trail.first < 0 ? -1 : trail.first + row.position - extent.start;
      pieces.push_back({static_cast<int>(rows.size()), 0, {first, trail.resumes}});
    }
    ++pieces.back().count;
    rows.push_back(row);
  }
}

}  // namespace

sparse::Layout checked_layout(const SparseShape& shape, int ratio) {
  const auto [heads, size, window, index_heads, top_k, quantised, is_v41] = shape;
  if (heads < 4 || heads > 1024 || heads % 4 != 0)
    fail(kSparse, "the number of heads must be a multiple of 4 up to 1024, got ", heads);
  if (size != 128 && size != sparse::kMaxSize)
    fail(kSparse, "a head's size must be 128 or 512, got ", size);
  if (window < kCoarseRatio || window > kMaxSide)
    fail(kSparse, "the window must be from ", kCoarseRatio, " to ", kMaxSide, ", got ", window);
  if (index_heads < 1 || index_heads > sparse::kMaxIndexHeads)
    fail(kSparse, "the indexer must have 1 to 64 heads, got ", index_heads);
  if (top_k < 1 || top_k > kMaxSide)
    fail(kSparse, "top_k must be from 1 to ", kMaxSide, ", got ", top_k);
  if (ratio != 0 && ratio != kFineRatio && ratio != kCoarseRatio)
    fail(kSparse, "the ratio must be 0, 4 or 128, got ", ratio);
  return {shape, ratio};
}

SparsePageBytes sparse_page_bytes(const SparseShape& shape, int ratio) {
  const sparse::Layout layout = checked_layout(shape, ratio);
  return {layout.full_bytes(), layout.windowed_bytes()};
}

int64_t sparse_projections(const SparseShape& shape, int ratio) {
  const sparse::Layout layout = checked_layout(shape, ratio);
  return 2 * layout.halves() * layout.channels() + (layout.is_fine() ? shape.index_heads : 0);
}

SparsePlan plan_sparse(const SparseShape& shape, Device device, std::span<const SparseExtent> batch,
                       std::array<int, 2> pages, int tokens) {
  checked_layout(shape, 0);
  SparseSizes sizes{shape, device};
  std::vector<sparse::Row> rows;
  std::vector<sparse::Piece> pieces;
  std::vector<int32_t> numbers;
  int most_entries = 0;
  bool has_prompts = false;
  for (const SparseExtent& extent : batch) {
    check_extent(extent, batch.front(), std::ssize(rows), pages[1]);
    const auto& [start, count, full, windowed, role, trail] = extent;
    sizes.has_blocks = role == Role::kBlock;
    const int end = start + count;
    const int end_page = ceil_div(end, kPageTokens);
    sparse::Row row{0, end, sizes.pages, sizes.pages};
    if (full.empty()) {
      for (int i = 0; i < end_page; ++i) numbers.push_back(sizes.pages++);
    } else {
      const int first_page = std::max(0, start - shape.window + 1) / kPageTokens;
      if (!sizes.has_blocks) row.full = append_pages(numbers, full, 0, end_page, pages[0]);
      row.windowed = append_pages(numbers, windowed, first_page, end_page, pages[1]);
    }
    append_rows(row, extent, rows, pieces);
    sizes.has_chunks = sizes.has_chunks || count > 1;
    has_prompts = has_prompts || (count > 1 && role == Role::kText);
    if (!sizes.has_blocks) most_entries = std::max(most_entries, end / kFineRatio);
  }

  if (tokens > std::ssize(rows)) rows.resize(tokens, {-1, 0, 0, 0});
  if (!has_prompts) pieces.resize(rows.size());  // so that a graph serves wherever pages end
  sizes.tokens = static_cast<int>(rows.size());
  sizes.pieces = static_cast<int>(pieces.size());
  if (most_entries > shape.top_k)
    sizes.scored = static_cast<int>(std::bit_ceil<uint32_t>(std::max(most_entries, 64)));
  const int first_number = 4 * (sizes.tokens + sizes.pieces);
  for (sparse::Row& row : rows) {
    row.full += first_number;
    row.windowed += first_number;
  }
  SparsePlan plan{sizes, {}};
  append_words(plan.words, std::span(rows));
  append_words(plan.words, std::span(pieces));
  append_words(plan.words, std::span(numbers));
  return plan;
}

}  // namespace mxfour
