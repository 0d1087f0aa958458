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
  const auto lengths = [&](const std::vector<int>& evidence, const StepCost& cost, int rows = 256,
                           int length = 0) {
    Drafts policy({.cost = cost, .length = length});
    for (int i = 0; i < 500; ++i) {
      policy.note({0, 0}, 0, i % 50 == 0);
      policy.note({0, 1}, 0, i % 2 == 0);
      policy.note({0, 2}, 0, i % 20 != 0);
    }
    std::vector<std::vector<Guess>> drafts;
    drafts.reserve(evidence.size());
    for (const int level : evidence) drafts.emplace_back(7, Guess{0, level});
    return policy.lengths(std::vector<std::span<const Guess>>(drafts.begin(), drafts.end()), rows);
  };
  const StepCost cost{.fixed = 1, .row = 0.1};
  EXPECT_EQ(lengths({0}, cost), std::vector{0});
  EXPECT_EQ(lengths({1}, cost), std::vector{2});  // 1.75 / 1.3 beats 1.5 / 1.2 and 1.875 / 1.4
  EXPECT_EQ(lengths({0, 2}, cost), (std::vector{0, 7}));
  EXPECT_EQ(lengths({1, 2}, cost, 3), (std::vector{0, 3}));
  EXPECT_EQ(lengths(std::vector(40, 1), cost), std::vector(40, 0));
  EXPECT_EQ(lengths({1}, {.fixed = 1, .experts = 30, .share = 0.05}), std::vector{0});
  EXPECT_EQ(lengths({0, 0, 0}, cost, 5, 4), (std::vector{4, 1, 0}));
}

TEST(Drafts, BlocksStopWhenTheyFailAndComeBackWhenTheyHold) {
  Drafts policy(
      {.block_rows = 5, .block_guesses = 5, .block_cost = {0.3}, .cost = {1, 0, 0, 0.02}});
  const auto blocks_in = [&](int steps, bool holds) {
    int blocks = 0;
    for (int i = 0; i < steps; ++i, policy.note_step()) {
      if (!policy.wants_blocks(1, 256)) continue;
      policy.note_blocks(1, 256);
      for (int place = 0; place < (holds ? 5 : 1); ++place) policy.note({}, place, holds);
      ++blocks;
    }
    return blocks;
  };
  EXPECT_LT(blocks_in(2000, false), 20);
  EXPECT_GT(blocks_in(4000, true), 2000);
  EXPECT_FALSE(policy.wants_blocks(kMaxAnchors + 1, 256));
}

}  // namespace
}  // namespace mxfour::engine
