// Which pages of the cache each sequence has, and which prefixes they hold. It knows no device.
//
// A full page is named by the page before it, its adapter and its own tokens, so equal names mean
// equal contents. A named page can be shared, and stays findable after its release until it is
// needed for something else.
#pragma once

#include <map>
#include <optional>

#include "mxfour/model.h"

namespace mxfour::engine {

constexpr int32_t kNoPage = -1;

/// One sequence's pages. Windowed layers give theirs up as the window passes.
struct Lease {
  ByKind<std::vector<int32_t>> pages;
  int first_windowed = 0;
  int named = 0;     // how many pages from the start have been offered as prefixes
  int64_t name = 0;  // the last one's
  int64_t adapter = 0;
};

class PageTable {
 public:
  /// `window` is 0 if no layer has one.
  PageTable(ByKind<int> pages, int window);

  /// Finds the longest cached prefix of `tokens` within `reusable`, and reserves full layers' pages
  /// for the rest. Returns the prefix's length, or nothing if there is no room.
  std::optional<int> admit(Lease& lease, std::span<const int32_t> tokens, int reusable,
                           int64_t adapter);

  /// Gives up what no position from `start` on can see, and makes room for those before `end`.
  /// Returns how far the room reaches.
  int advance(Lease& lease, int start, int end);

  /// Offers the full pages of `tokens` as prefixes. Whatever runs later must find them written.
  void publish(Lease& lease, std::span<const int32_t> tokens);

  void release(Lease& lease);
  void forget_prefixes();

  [[nodiscard]] int free_pages(LayerKind kind) const { return pools_[kind].available(); }

 private:
  struct Key {
    int64_t parent;
    int64_t adapter;
    std::array<int32_t, kPageTokens> tokens;

    bool operator<(const Key& other) const {
      return std::tie(parent, adapter, tokens) <
             std::tie(other.parent, other.adapter, other.tokens);
    }
  };

  struct Prefix {
    int64_t name;
    ByKind<int32_t> pages;  // it goes with its full layers' page
  };

  using Prefixes = std::map<Key, Prefix>;

  struct Page {
    int users = 0;
    int64_t freed = 0;  // when, if it has a prefix and no users
    Prefixes::value_type* prefix = nullptr;
  };

  /// Free pages without a prefix go first, and then those that were freed longest ago.
  struct Pool {
    int size = 0;
    std::vector<Page> pages;  // as many as have ever been used
    std::vector<int32_t> blank;
    std::map<int64_t, int32_t> cached;

    [[nodiscard]] int available() const {
      return static_cast<int>(size - pages.size() + blank.size() + cached.size());
    }
  };

  static Key key_of(const Lease& lease, std::span<const int32_t> tokens, int page);
  [[nodiscard]] int first_seen_page(int position) const;
  int32_t take(LayerKind kind);
  void share(LayerKind kind, int32_t page);
  void drop(LayerKind kind, int32_t page);
  void unname(LayerKind kind, int32_t page);

  ByKind<Pool> pools_;
  int window_;
  Prefixes prefixes_;
  int64_t clock_ = 0;  // for names and for times
  int64_t root_ = 0;   // the name before a first page
};

}  // namespace mxfour::engine
