// The dense planner, on seeded random problems: every launch must exist, fit and cover its outputs.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "cuda/plan/dense.h"

namespace mxfour::cuda {
namespace {

constexpr Card kCards[] = {{132, 232448, true},
                           {114, 232448, true},
                           {16, 232448, true},
                           {108, 166912, false},
                           {82, 101376, false}};

DenseProblem random_problem(std::mt19937& random) {
  const auto up_to = [&](double most) {
    return static_cast<int>(std::pow(most, std::uniform_real_distribution()(random)));
  };
  static const uint8_t kSomewhere = 0;
  DenseProblem problem{
      static_cast<DenseFormat>(random() % 3), up_to(3), up_to(20000), 0, {}, {}, true};
  DensePart& part = problem.parts[0];
  part.weight.rows = up_to(5000) * (random() % 2 == 0 ? 8 : 1);
  part.out_is_f32 = random() % 4 == 0;
  if (problem.format == DenseFormat::kBf16 && random() % 2 == 0)
    part.weight.compressed = &kSomewhere;
  if (random() % 4 == 0) problem.parts[1] = part;
  return problem;
}

void check_launch(const Card& card, const DenseProblem& problem, const DenseLaunch& launch) {
  ASSERT_LE(launch.shared_bytes, card.shared_bytes);
  ASSERT_TRUE(launch.stages >= 2 &&
              launch.stages <= (launch.octets <= kFewOctets ? kMaxStages : kMaxTileStages));
  ASSERT_TRUE(launch.segments >= 1 && launch.segments <= kMaxSegments);
  if (launch.strips == 1) return;
  ASSERT_TRUE(card.sm90 && has_tile_kernel(launch.format, launch.strips, launch.octets));
  const int each = launch.segments / launch.splits / launch.teams;
  ASSERT_EQ(each * launch.splits * launch.teams, launch.segments);
  ASSERT_TRUE(launch.octets <= kFewOctets ? each == 1 : launch.splits == 1 || each <= 2);
  const bool stays = launch.way_out != WayOut::kExchange && launch.strips == 8;
  if (launch.octets == kWideOctets && each > 1) {
    ASSERT_EQ(launch.way_out, WayOut::kBoxes);
  }
  ASSERT_TRUE(stays || launch.clusters == Items::of(problem, launch).count());
}

TEST(DensePlan, EveryLaunchIsValidAndTheSegmentsIgnoreTheBatch) {
  std::seed_seq seed{1};  // NOLINT(cert-msc51-cpp): a failure must repeat
  std::mt19937 random(seed);
  for (int round = 0; round < 3000; ++round) {
    const Card& card = kCards[round % std::size(kCards)];
    DenseProblem problem = random_problem(random);
    std::set<int> segments;
    for (const int tokens : {1, 9, 24, 32, 33, 100, 256, 1000, 5000}) {
      problem.tokens = tokens;
      for (const bool invariant : {false, true}) {
        problem.invariant = invariant;
        ASSERT_NO_FATAL_FAILURE(check_launch(card, problem, plan_dense(card, problem))) << round;
      }
      const DenseLaunch ahead = plan_dense(card, problem, true);
      ASSERT_NO_FATAL_FAILURE(check_launch(card, problem, ahead)) << round;
      segments.insert({plan_dense(card, problem).segments, ahead.segments});
    }
    ASSERT_EQ(segments.size(), 1) << round;
  }
}

TEST(DensePlan, ATransposedWeightHasATileKernelForAnyBatch) {
  std::seed_seq seed{2};  // NOLINT(cert-msc51-cpp): a failure must repeat
  std::mt19937 random(seed);
  for (int round = 0; round < 3000; ++round) {
    const Card& card = kCards[round % std::size(kCards)];
    DenseProblem problem = random_problem(random);
    problem.format = DenseFormat::kTransposed;
    problem.parts[0].weight.compressed = nullptr;
    problem.parts[1] = {};
    problem.tokens = 1 << random() % 14;
    problem.invariant = round % 2 == 0;
    if (card.sm90) {
      ASSERT_NO_FATAL_FAILURE(check_launch(card, problem, plan_dense(card, problem))) << round;
    }
  }
}

TEST(DensePlan, TheGpuTestsShapesReachTheTurnedAndTheWideTiles) {
  const auto plan = [](DenseFormat format, int rows, int columns, int tokens) {
    DenseProblem problem{format, 1, columns, tokens, {}, {}, true};
    problem.parts[0].weight.rows = rows;
    return plan_dense(kCards[0], problem);
  };
  using enum DenseFormat;
  std::set<std::pair<int, int>> tiles;
  for (const DenseLaunch& launch :
       {plan(kBf16, 5112, 2840, 250), plan(kBf16, 2872, 4072, 250), plan(kBf16, 2296, 8152, 250)}) {
    EXPECT_EQ(launch.format, kTurned);
    tiles.emplace(launch.strips, launch.octets);
  }
  EXPECT_EQ(tiles.size(), 3);
  for (const DenseFormat format : {kBf16, kFp8, kTransposed}) {
    const DenseLaunch launch = plan(format, 4088, 4040, 4090);
    EXPECT_TRUE(launch.octets == kWideOctets && launch.segments > 2);
  }
}

TEST(DensePlan, ItemsCoverEveryTileOnce) {
  for (const Items items : {Items{5, 5, 1, 1}, Items{20, 37, 3, 2}, Items{16, 32, 1, 4}}) {
    std::set<std::array<int, 4>> seen;
    for (uint32_t index = 0; index < items.count(); ++index) {
      const auto [group, part, tile, batch] = items.at(index);
      const int tiles = part == 0 ? items.first_tiles : items.tiles - items.first_tiles;
      EXPECT_TRUE(group < items.groups && tile < tiles && batch < items.batches);
      seen.insert({group, part, tile, batch});
    }
    EXPECT_EQ(seen.size(), items.count());
  }
}

}  // namespace
}  // namespace mxfour::cuda
