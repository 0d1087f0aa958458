#include "engine/drafts.h"

#include <gtest/gtest.h>

namespace mxfour::engine {
namespace {

using Tokens = std::vector<int32_t>;

Tokens ngram_after(const Tokens& text) {
  Tokens tokens;
  for (const Guess& guess : draft_ngram(text)) tokens.push_back(guess.token);
  return tokens;
}

TEST(Ngram, FollowsTheLatestOfTheLongestMatches) {
  EXPECT_EQ(ngram_after({1}), Tokens{});
  EXPECT_EQ(ngram_after({1, 2, 3}), Tokens{});
  EXPECT_EQ(ngram_after({4, 4}), Tokens(7, 4));
  EXPECT_EQ(ngram_after({1, 2, 3, 1}), (Tokens{2, 3, 1, 2, 3, 1, 2}));
  const Tokens text{1, 2, 5, 1, 2, 6, 2, 7, 8, 9, 1, 2};
  EXPECT_EQ(ngram_after(text), (Tokens{6, 2, 7, 8, 9, 1, 2}));
  EXPECT_EQ(draft_ngram(text).front().evidence, 1);
  EXPECT_EQ(draft_ngram(text).back().evidence, kEvidenceLevels - 1);
}

TEST(Drafts, AreCheckedOnlyWhereTheyPay) {
  Odds odds;
  for (int i = 0; i < 500; ++i) {
    odds.note({0, 0}, i % 50 == 0);
    odds.note({0, 1}, i % 2 == 0);
    odds.note({0, 2}, i % 20 != 0);
  }
  const auto lengths = [&](const std::vector<int>& evidence, const StepCost& cost, int rows = 256) {
    std::vector<std::vector<Guess>> drafts;
    drafts.reserve(evidence.size());
    for (const int level : evidence) drafts.emplace_back(kMaxDraftTokens, Guess{0, level});
    return draft_lengths(std::vector<std::span<const Guess>>(drafts.begin(), drafts.end()), odds,
                         cost, rows);
  };
  const StepCost cost{.fixed = 1, .row = 0.1};
  EXPECT_EQ(lengths({0}, cost), std::vector{0});
  EXPECT_EQ(lengths({1}, cost), std::vector{2});  // 1.75 / 1.3 beats 1.5 / 1.2 and 1.875 / 1.4
  EXPECT_EQ(lengths({0, 2}, cost), (std::vector{0, 7}));
  EXPECT_EQ(lengths({1, 2}, cost, 3), (std::vector{0, 3}));
  EXPECT_EQ(lengths(std::vector(40, 1), cost), std::vector(40, 0));
  EXPECT_EQ(lengths({1}, {.fixed = 1, .experts = 30, .share = 0.05}), std::vector{0});
}

}  // namespace
}  // namespace mxfour::engine
