// Guesses at a sequence's next tokens, which the engine checks several at a time.
//
// A guess counts only if it is the token that the request draws anyway, so no drafter changes a
// bit.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace mxfour {

constexpr int kMaxDraftTokens = 15;
constexpr int kEvidenceLevels = 8;

struct Guess {
  int32_t token = 0;

  /// From 0 to kEvidenceLevels - 1. The engine learns how often the guesses of each level hold.
  int evidence = 0;
};

/// From a prompt and its reply so far to what may follow. It must not throw. A draft ends after
/// kMaxDraftTokens, or before a guess that is out of range.
using Drafter = std::function<std::vector<Guess>(std::span<const int32_t> tokens)>;

/// Up to seven tokens that followed the latest of the longest earlier matches of the text's end.
/// Its evidence is the length of the match, and any of kEvidenceLevels tokens counts as the
/// longest.
std::vector<Guess> draft_ngram(std::span<const int32_t> tokens);

}  // namespace mxfour
