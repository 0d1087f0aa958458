#include <algorithm>

#include "mxfour/drafting.h"

namespace mxfour {

std::vector<Guess> draft_ngram(std::span<const int32_t> tokens) {
  constexpr int kGuesses = 7;
  const int size = static_cast<int>(tokens.size());
  int longest = 0;
  int after = 0;  // that match
  for (int end = size - 1; end > longest && longest < kEvidenceLevels; --end) {
    const int most = std::min(end, kEvidenceLevels);
    int length = 0;
    while (length < most && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= longest) continue;
    longest = length;
    after = end;
  }

  // A match that lies close to the end is a period, which goes on.
  std::vector<Guess> draft(longest == 0 ? 0 : kGuesses);
  for (int i = 0; i < std::ssize(draft); ++i)
    draft[i] = {tokens[after + i % (size - after)], std::min(longest + i, kEvidenceLevels) - 1};
  return draft;
}

}  // namespace mxfour
