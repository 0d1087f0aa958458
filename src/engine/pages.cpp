#include "engine/pages.h"

#include <algorithm>
#include <utility>

#include "format/bits.h"

namespace mxfour::engine {

PageTable::PageTable(ByKind<int> pages, int window) : window_(window) {
  pools_[kFull].size = pages[kFull];
  pools_[kWindowed].size = pages[kWindowed];
}

std::optional<int> PageTable::admit(Lease& lease, std::span<const int32_t> tokens, int reusable,
                                    int64_t adapter) {
  // A prefix can end wherever the windowed layers still have all that the next token sees.
  std::vector<const Prefix*> found;
  int usable = 0;
  lease = {.pages = {}, .name = root_, .adapter = adapter};
  for (int page = 0, unbroken_from = 0; page < reusable / kPageTokens; ++page) {
    const auto next = prefixes_.find(key_of(lease, tokens, page));
    if (next == prefixes_.end()) break;
    found.push_back(&next->second);
    lease.name = next->second.name;
    if (next->second.pages[kWindowed] == kNoPage) unbroken_from = page + 1;
    if (window_ == 0 || unbroken_from <= first_seen_page((page + 1) * kPageTokens))
      usable = page + 1;
  }

  const int cached = usable * kPageTokens;
  lease.name = usable == 0 ? root_ : found[usable - 1]->name;
  lease.named = usable;
  lease.first_windowed = first_seen_page(cached);
  for (int page = 0; page < usable; ++page) {
    share(kFull, lease.pages[kFull].emplace_back(found[page]->pages[kFull]));
    if (window_ == 0) continue;
    const bool is_seen = page >= lease.first_windowed;
    lease.pages[kWindowed].push_back(is_seen ? found[page]->pages[kWindowed] : kNoPage);
    if (is_seen) share(kWindowed, lease.pages[kWindowed].back());
  }
  const int64_t needed = ceil_div(std::ssize(tokens), kPageTokens);
  if (needed - usable > free_pages(kFull) || (window_ > 0 && free_pages(kWindowed) == 0)) {
    release(lease);
    return std::nullopt;
  }
  while (std::ssize(lease.pages[kFull]) < needed) lease.pages[kFull].push_back(take(kFull));
  return cached;
}

int PageTable::advance(Lease& lease, int start, int end) {
  for (; lease.first_windowed < first_seen_page(start); ++lease.first_windowed)
    drop(kWindowed, std::exchange(lease.pages[kWindowed][lease.first_windowed], kNoPage));
  for (const LayerKind kind : {kFull, kWindowed}) {
    if (kind == kWindowed && window_ == 0) break;
    std::vector<int32_t>& pages = lease.pages[kind];
    while (std::ssize(pages) * kPageTokens < end && free_pages(kind) > 0)
      pages.push_back(take(kind));
    end = std::min(end, static_cast<int>(pages.size()) * kPageTokens);
  }
  return end;
}

void PageTable::publish(Lease& lease, std::span<const int32_t> tokens) {
  for (; lease.named < std::ssize(tokens) / kPageTokens; ++lease.named) {
    auto& entry =
        *prefixes_
             .try_emplace(key_of(lease, tokens, lease.named), Prefix{++clock_, {kNoPage, kNoPage}})
             .first;
    lease.name = entry.second.name;
    for (const LayerKind kind : {kFull, kWindowed}) {
      const int32_t own = lease.pages[kind].empty() ? kNoPage : lease.pages[kind][lease.named];
      if (own == kNoPage || entry.second.pages[kind] != kNoPage) continue;
      entry.second.pages[kind] = own;
      pools_[kind].pages[own].prefix = &entry;
    }
  }
}

void PageTable::release(Lease& lease) {
  // A full layer's last pages are the first to be reused, and a windowed layer's first ones.
  std::ranges::reverse(lease.pages[kFull]);
  for (const LayerKind kind : {kFull, kWindowed}) {
    for (const int32_t page : lease.pages[kind]) {
      if (page != kNoPage) drop(kind, page);
    }
  }
  lease = {};
}

void PageTable::forget_prefixes() {
  while (!prefixes_.empty()) unname(kFull, prefixes_.begin()->second.pages[kFull]);
  root_ = ++clock_;  // so that nobody finds what the running sequences go on to publish
}

PageTable::Key PageTable::key_of(const Lease& lease, std::span<const int32_t> tokens, int page) {
  Key key{lease.name, lease.adapter, {}};
  std::copy_n(tokens.begin() + ptrdiff_t{page} * kPageTokens, kPageTokens, key.tokens.begin());
  return key;
}

int PageTable::first_seen_page(int position) const {
  return window_ == 0 ? 0 : std::max(0, position - window_ + 1) / kPageTokens;
}

int32_t PageTable::take(LayerKind kind) {
  Pool& pool = pools_[kind];
  if (pool.blank.empty() && std::ssize(pool.pages) < pool.size) {
    pool.blank.push_back(static_cast<int32_t>(pool.pages.size()));
    pool.pages.emplace_back();
  }
  if (pool.blank.empty()) unname(kind, pool.cached.begin()->second);
  const int32_t page = pool.blank.back();
  pool.blank.pop_back();
  pool.pages[page].users = 1;
  return page;
}

void PageTable::share(LayerKind kind, int32_t page) {
  Page& own = pools_[kind].pages[page];
  if (own.users++ == 0) pools_[kind].cached.erase(own.freed);
}

void PageTable::drop(LayerKind kind, int32_t page) {
  Pool& pool = pools_[kind];
  Page& own = pool.pages[page];
  if (--own.users > 0) return;
  if (own.prefix == nullptr) return pool.blank.push_back(page);
  own.freed = ++clock_;
  pool.cached.emplace(own.freed, page);
}

void PageTable::unname(LayerKind kind, int32_t page) {
  auto& [key, prefix] = *pools_[kind].pages[page].prefix;
  for (const LayerKind each : {kFull, kWindowed}) {
    if ((kind == kWindowed && each == kFull) || prefix.pages[each] == kNoPage) continue;
    Pool& pool = pools_[each];
    const int32_t number = std::exchange(prefix.pages[each], kNoPage);
    pool.pages[number].prefix = nullptr;
    if (pool.pages[number].users > 0) continue;
    pool.cached.erase(pool.pages[number].freed);
    pool.blank.push_back(number);
  }
  if (kind == kFull) prefixes_.erase(Key(key));
}

}  // namespace mxfour::engine
