// What the kernels rely on in a launch, on cards that no test machine has too.
#include "cuda/plan/plan.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

namespace mxfour::cuda {
namespace {

constexpr Card kH200{132, 232448, true};
constexpr std::array<Card, 4> kCards = {kH200,
                                        {132, 232448, false},
                                        {108, 166912, false} /* A100 */,
                                        {82, 101376, false} /* RTX 3090 */};

void check_launch(const Card& card, const Load& load, const ProductShape& product,
                  std::set<Kernel>& seen) {
  const Launch launch = plan_product(card, load, product);
  const KernelShape shape = shape_of(launch.kernel);
  seen.insert(launch.kernel);
  EXPECT_EQ(shape.bulk_copies, card.sm90);
  EXPECT_LE(launch.shared_bytes, card.shared_bytes);
  EXPECT_TRUE(launch.stages >= 2 && launch.stages <= kMaxStages) << launch.stages;
  EXPECT_GE(shape.octets, run_octets(card, load));
  EXPECT_FALSE(product.backward && shape.is_for_few());
  EXPECT_TRUE(!(load.spans_128 && product.matrix.gated) || shape.tiles() == 4);
  // A block reads its first run before it knows that there is one.
  const tiles::Grid grid = tiles::grid_of(product.matrix);
  const int64_t slabs = ceil_div(product.backward ? grid.columns : grid.rows, shape.tiles());
  EXPECT_TRUE(launch.blocks >= 1 &&
              (launch.blocks - 1) / slabs < max_octets(load.slots, load.experts));
}

TEST(Plan, EveryLaunchFitsItsCardAndItsSchedule) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp,*-generator-seed): it must repeat
  const auto draw = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << random() % bits));
  };
  std::set<Kernel> seen;
  for (int trial = 0; trial < 4000; ++trial) {
    const int tokens = draw(15);
    const Load load{tokens, tokens * draw(3), draw(9), trial % 3 == 0};
    const int64_t hidden = int64_t{32} * draw(8);
    const int64_t intermediate = int64_t{32} * draw(7);
    for (const bool backward : {false, true}) {
      check_launch(kCards[trial % 4], load, {{2 * intermediate, hidden, true}, backward}, seen);
      check_launch(kCards[trial % 4], load, {{hidden, intermediate, false}, backward}, seen);
    }
  }
  EXPECT_EQ(seen.size(), 8);
}

TEST(Plan, TheBoundsHoldForAnyRouting) {
  std::mt19937 random(2);  // NOLINT(cert-msc51-cpp,*-generator-seed): it must repeat
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int> rows(1 + random() % 20);
    Load load{0, 0, static_cast<int>(rows.size()), false};
    // One row more than a whole number of octets wastes the most.
    for (int& count : rows) {
      load.slots += count = static_cast<int>(random() % (1 + trial % 50) * kOctet + 1);
    }
    load.tokens = load.slots;
    int64_t octets = 0;
    int64_t runs = 0;
    for (const int count : rows) {
      octets += ceil_div(count, kOctet);
      runs += ceil_div(ceil_div(count, kOctet), run_octets(kH200, load));
    }
    EXPECT_EQ(max_octets(load.slots, load.experts), octets);
    EXPECT_GE(max_items(kH200, load, {{32, 32, false}, false}), runs);
  }
}

TEST(Plan, OnlyAFewTokensThatRarelyShareAnExpertGoDirectly) {
  EXPECT_TRUE(goes_directly({1, 1, 1, false}, {2880, 2880}));
  EXPECT_TRUE(goes_directly({3, 12, 32, false}, {2880, 2880}));
  EXPECT_TRUE(goes_directly({8, 8, 1, false}, {576, 1536}));
  EXPECT_FALSE(goes_directly({8, 8, 1, false}, {2880, 2880}));
  EXPECT_FALSE(goes_directly({3, 12, 8, false}, {2880, 2880}));
  EXPECT_FALSE(goes_directly({16, 64, 256, false}, {2880, 2880}));
  EXPECT_FALSE(goes_directly({1, kMaxDirectTopK + 1, 256, false}, {2880, 2880}));
}

TEST(Plan, FewItemsCannotCrowdOntoOneMultiprocessor) {
  const Launch launch = plan_product(kH200, {1, 4, 32, false}, {{2880, 2880, false}, false});
  EXPECT_EQ(launch.blocks, 180);
  EXPECT_EQ(kH200.shared_bytes / launch.shared_bytes, 2);
}

}  // namespace
}  // namespace mxfour::cuda
