// The GPU's weight layout, read on the host as PTX's manual says that the tensor cores read it.
#include "format/tiles.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "format/bf16.h"

namespace mxfour {
namespace {

struct Case {
  MatrixShape shape;
  int lowest_scale;
  int highest_scale;
  bool wide;
};

class Tiles : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    std::mt19937 random(7);  // NOLINT(cert-msc51-cpp,*-generator-seed): it must repeat
    std::uniform_int_distribution<int> scale(GetParam().lowest_scale, GetParam().highest_scale);
    for (uint8_t& byte : codes_) byte = random();
    for (uint8_t& byte : scales_) byte = scale(random);
    scales_.front() = GetParam().lowest_scale;
    scales_.back() = GetParam().highest_scale;
    prepare("matrix", matrix(codes_), matrix(scales_), shape_.gated, Layout::kTiles, flat(tiled_));
    memcpy(&scaling_, &tiled_[tiled_.size() - tiles::kTrailerBytes], sizeof scaling_);
  }

  [[nodiscard]] Tensor matrix(std::vector<uint8_t>& bytes) const {
    return Tensor::dense(bytes.data(), DType::kUInt8,
                         {shape_.rows, std::ssize(bytes) / shape_.rows});
  }

  static Tensor flat(std::vector<uint8_t>& bytes) {
    return Tensor::dense(bytes.data(), DType::kUInt8, {std::ssize(bytes)});
  }

  /// From the checkpoint's bytes. Padding is zero.
  [[nodiscard]] double stored(int64_t row, int64_t column) const {
    if (shape_.gated) row = row / 16 * 16 + row % 8 * 2 + row % 16 / 8;
    if (row >= shape_.rows || column >= shape_.columns) return 0;
    constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    const int64_t at = row * shape_.columns + column;
    const int code = codes_[at / 2] >> at % 2 * 4 & 15;
    return std::ldexp(code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8],
                      scales_[at / 32] - 127);
  }

  /// From the register of the lane that holds this element of an m16k16 operand.
  [[nodiscard]] double decoded(int64_t row, int64_t column) const {
    const uint8_t* tile =
        &tiled_[(row / 64 * tiles::grid_of(shape_).columns + column / 64) * tiles::kBytes];
    const int64_t strip = row % 64 / 16;
    const int64_t step = column % 64 / 16;
    const int64_t lane = row % 8 * 4 + column % 8 / 2;
    uint32_t word = 0;
    memcpy(&word, tile + ((strip * 4 + step) * 32 + lane) * 4, sizeof word);
    uint32_t registers[4];
    tiles::spread(word, registers);
    const uint32_t pair = registers[row % 16 / 8 + column % 16 / 8 * 2];
    const uint32_t scale =
        tile[tiles::kCodeBytes + (row % 8 * 4 + strip) * 4 + row % 16 / 8 * 2 + step / 2];
    const float value =
        (column % 2 == 0 ? low_bf16(pair) : high_bf16(pair)) * (scaling_.wide != 0 ? 0x1p126F : 1);
    return round_bf16(value * low_bf16(scale << 7)) * scaling_.gain;
  }

  MatrixShape shape_ = GetParam().shape;
  std::vector<uint8_t> codes_ = std::vector<uint8_t>(shape_.rows * shape_.columns / 2);
  std::vector<uint8_t> scales_ = std::vector<uint8_t>(codes_.size() / 16);
  std::vector<uint8_t> tiled_ = std::vector<uint8_t>(prepared_bytes(shape_, Layout::kTiles), 0xFF);
  tiles::Scaling scaling_{};
};

TEST_P(Tiles, EveryLaneDecodesItsElementsExactly) {
  EXPECT_EQ(scaling_.wide != 0, GetParam().wide);
  const tiles::Grid grid = tiles::grid_of(shape_);
  for (int64_t row = 0; row < grid.rows * 64; ++row) {
    for (int64_t column = 0; column < grid.columns * 64; ++column) {
      ASSERT_EQ(decoded(row, column), stored(row, column)) << row << ", " << column;
    }
  }
}

TEST_P(Tiles, RestoreGivesBackTheBytes) {
  std::vector<uint8_t> codes(codes_.size());
  std::vector<uint8_t> scales(scales_.size());
  restore(flat(tiled_), shape_.gated, Layout::kTiles, matrix(codes), matrix(scales));
  EXPECT_EQ(codes, codes_);
  EXPECT_EQ(scales, scales_);
}

INSTANTIATE_TEST_SUITE_P(Shapes, Tiles,
                         testing::Values(Case{{32, 32, false}, 2, 128, false},
                                         Case{{96, 160, false}, 18, 144, false},
                                         Case{{192, 96, true}, 17, 144, true},
                                         Case{{128, 128, true}, 130, 145, true},
                                         Case{{64, 416, true}, 2, 252, true}));

}  // namespace
}  // namespace mxfour
