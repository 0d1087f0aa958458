// Checked arguments of DeepSeek-V4's attention, and where its keys lie.
//
// A key is its plain values' E4M3 codes, its turned pairs as BF16, and 16 bytes that begin with an
// E8M0 scale for each 64 codes. An entry lies in the page of its last token, so that a page's
// contents follow from the tokens up to its end. A token reads no key that it does not see.
#pragma once

#include "core/attention_problem.h"
#include "core/problem.h"
#include "core/spread.h"
#include "format/e2m1.h"
#include "format/e4m3.h"
#include "format/e8m0.h"
#include "mxfour/sparse.h"

namespace mxfour::sparse {

constexpr int kKeyBlock = 64;
constexpr int kIndexBlock = 32;
constexpr int kMaxSize = 512;
constexpr int kMaxIndexHeads = 64;
constexpr int kTileKeys = 64;
constexpr int kPageEntries = kPageTokens / kFineRatio;

/// A plan's words are a Row for each token, the pieces, and then page numbers.
struct alignas(16) Row {
  int position;  // negative in an idle row
  int end;       // of its sequence's new tokens
  int full;      // the word that has page 0
  int windowed;  // or would have
};

struct alignas(16) Piece {
  int row = 0;
  int count = 0;
  Trail trail;
};

struct Layout {
  SparseShape shape;
  int ratio;

  [[nodiscard]] MXFOUR_INLINE bool is_fine() const { return ratio == kFineRatio; }
  [[nodiscard]] MXFOUR_INLINE int halves() const { return is_fine() ? 2 : 1; }
  [[nodiscard]] MXFOUR_INLINE int plain() const { return shape.size - 2 * kTurnedPairs; }

  [[nodiscard]] MXFOUR_INLINE int key_bytes() const {
    return shape.quantised ? plain() + 4 * kTurnedPairs + 16 : 2 * shape.size;
  }

  /// Without its scales, which follow those of the whole page.
  [[nodiscard]] MXFOUR_INLINE int index_bytes() const {
    return shape.quantised ? kIndexSize / 2 : 2 * kIndexSize;
  }

  /// The compressor's, and then the indexer's.
  [[nodiscard]] MXFOUR_INLINE int channels() const {
    return ratio == 0 ? 0 : shape.size + (is_fine() ? kIndexSize : 0);
  }

  [[nodiscard]] MXFOUR_INLINE int full_bytes() const {
    const int scales = shape.quantised ? kIndexSize / kIndexBlock : 0;
    if (is_fine()) return kPageEntries * (key_bytes() + index_bytes() + scales);
    return ratio == 0 ? 0 : key_bytes();
  }

  /// After the keys, three floats for each channel of each of core/sparse/store.h's states.
  [[nodiscard]] MXFOUR_INLINE int windowed_bytes() const {
    return kPageTokens * key_bytes() + (1 + halves()) * 3 * channels() * 4;
  }
};

/// An upper bound on the keys that a token sees, in whole tiles.
MXFOUR_INLINE int most_seen(const SparseSizes& sizes, int ratio) {
  const int fine = sizes.scored > 0 ? sizes.scored : sizes.shape.top_k;
  const int coarse = (fine + 1) / (kCoarseRatio / kFineRatio);
  const int entries = ratio == kFineRatio ? sizes.shape.top_k : ratio == 0 ? 0 : coarse;
  return round_up(sizes.shape.window + entries, kTileKeys);
}

struct Side {
  const float* bias;
  const float* gain;
};

struct Problem : Layout {
  SparseSizes sizes;
  float eps;
  float scale;        // times log2(e)
  float index_scale;  // of the heads' weights
  const int32_t* words;
  uint8_t* full;
  uint8_t* windowed;
  const float* key_gain;
  const float* sinks;
  Side sides[2];  // the compressor, and the indexer's
  Bf16* queries;
  Rows<const Bf16> keys;
  Rows<const float> projected;
  Bf16* out;
  Bf16* index_queries;  // these five may be null
  int32_t* chosen;
  float* factors;
  float* pooled;
  float* log_totals;
  float* scores;  // for a few tokens on a GPU: [tokens][heads, rounded up to 16][most_seen()]
  float frequencies[kTurnedPairs];

  [[nodiscard]] MXFOUR_INLINE Row row(int index) const {
    return reinterpret_cast<const Row*>(words)[index];
  }

  [[nodiscard]] MXFOUR_INLINE Piece piece(int index) const {
    return reinterpret_cast<const Piece*>(words + int64_t{4} * sizes.tokens)[index];
  }

  [[nodiscard]] MXFOUR_INLINE Pair turn(int position, int pair) const {
    const float angle = static_cast<float>(position) * frequencies[pair];
    return {cosf(angle), sinf(angle)};
  }

  // What a token sees

  [[nodiscard]] MXFOUR_INLINE int window_end(const Row& row) const {
    return sizes.has_blocks ? row.end : row.position + 1;
  }

  [[nodiscard]] MXFOUR_INLINE int in_window(const Row& row) const {
    return window_end(row) < shape.window ? window_end(row) : shape.window;
  }

  /// Those that have ended.
  [[nodiscard]] MXFOUR_INLINE int entries(int position) const {
    return is_fine() ? (position + 1) / kFineRatio : ratio == 0 ? 0 : (position + 1) / kCoarseRatio;
  }

  [[nodiscard]] MXFOUR_INLINE bool chooses(int position) const {
    return is_fine() && entries(position) > shape.top_k;
  }

  [[nodiscard]] MXFOUR_INLINE int seen(const Row& row) const {
    return in_window(row) + (chooses(row.position) ? shape.top_k : entries(row.position));
  }

  /// The window comes first, oldest first, and then the entries in their order.
  [[nodiscard]] MXFOUR_INLINE const uint8_t* seen_key(int64_t token, const Row& row,
                                                      int index) const {
    const int past = index - in_window(row);
    if (past < 0) return window_key(row, window_end(row) + past);
    return entry(row, chooses(row.position) ? chosen[token * shape.top_k + past] : past);
  }

  // The pages

  [[nodiscard]] MXFOUR_INLINE int page_at(const Row& row, int position) const {
    return words[row.windowed + position / kPageTokens];
  }

  [[nodiscard]] MXFOUR_INLINE uint8_t* in_page(int64_t page, int place) const {
    return windowed + page * windowed_bytes() + int64_t{place} * key_bytes();
  }

  [[nodiscard]] MXFOUR_INLINE uint8_t* window_key(const Row& row, int position) const {
    return in_page(page_at(row, position), position % kPageTokens);
  }

  [[nodiscard]] MXFOUR_INLINE uint8_t* page_of_entry(const Row& row, int index) const {
    constexpr int kPages = kCoarseRatio / kPageTokens;
    const int page = is_fine() ? index / kPageEntries : (index + 1) * kPages - 1;
    return full + int64_t{words[row.full + page]} * full_bytes();
  }

  [[nodiscard]] MXFOUR_INLINE uint8_t* entry(const Row& row, int index) const {
    return page_of_entry(row, index) + int64_t{is_fine() ? index % kPageEntries : 0} * key_bytes();
  }

  struct IndexKey {
    uint8_t* values;  // MXFP4 codes, low nibble first, or BF16
    uint8_t* scales;
  };

  [[nodiscard]] MXFOUR_INLINE IndexKey index_key(const Row& row, int index) const {
    uint8_t* first = page_of_entry(row, index) + int64_t{kPageEntries} * key_bytes();
    const int64_t place = index % kPageEntries;
    return {first + place * index_bytes(),
            first + int64_t{kPageEntries} * index_bytes() + place * (kIndexSize / kIndexBlock)};
  }

  /// A plain decoder, for all but the hottest loops.
  [[nodiscard]] MXFOUR_INLINE Pair key_pair(const uint8_t* key, int pair) const {
    const auto wide = [](const uint8_t* bytes) { return reinterpret_cast<const Bf16*>(bytes); };
    if (!shape.quantised) return Pair::at(wide(key), pair);
    if (2 * pair >= plain()) return Pair::at(wide(key + plain()), pair - plain() / 2);
    const uint8_t* codes = key + int64_t{2} * pair;
    return Pair{e4m3::decode(codes[0]), e4m3::decode(codes[1])} *
           e8m0::decode(key[plain() + 4 * kTurnedPairs + 2 * pair / kKeyBlock]);
  }

  // The rows

  [[nodiscard]] MXFOUR_INLINE int64_t head_at(int64_t token, int head) const {
    return (token * shape.heads + head) * shape.size;
  }

  [[nodiscard]] MXFOUR_INLINE Bf16* index_query(int64_t token, int head) const {
    return index_queries + (token * shape.index_heads + head) * kIndexSize;
  }

  [[nodiscard]] MXFOUR_INLINE float index_weight(int64_t token, int head) const {
    return round_bf16(round_bf16(projected[token][4 * channels() + head]) * index_scale);
  }

  /// Entries end at least `ratio` rows apart, even in packed texts.
  [[nodiscard]] MXFOUR_INLINE int64_t slot_of(int last_token) const { return last_token / ratio; }
};

/// Scores and chooses for some of the tokens.
struct Choice {
  Problem p;
  int first;
  int count;
  Bf16* scores;  // [count][p.sizes.scored]
};

}  // namespace mxfour::sparse
