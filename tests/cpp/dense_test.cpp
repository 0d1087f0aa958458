// The dense projections' public API, and the 12-bit layout that only a GPU reads.
#include "mxfour/dense.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <vector>

#include "format/compressed.h"
#include "mxfour/error.h"

namespace mxfour {
namespace {

TEST(Dense, ProjectsInBothDirections) {
  alignas(16) float weight[2][4] = {{1, 2, 3, 99}, {4, 5, 6, 99}};  // the last column is padding
  alignas(16) Bf16 x[] = {to_bf16(1), to_bf16(10), to_bf16(100)};
  float bias[] = {0.5, 0.25};
  float out[3] = {};
  DenseWeight dense{Tensor::dense(weight, DType::kFloat32, {1, 2, 4})};
  dense.values.shape[2] = 3;
  std::vector<std::byte> workspace(dense_backward_workspace_bytes(dense, 1));
  Context context;
  context.workspace = workspace;

  const Projection projection{dense, Tensor::dense(out, DType::kFloat32, {1, 1, 2}),
                              Tensor::dense(bias, DType::kFloat32, {1, 2})};
  const Tensor input = Tensor::dense(x, DType::kBFloat16, {1, 1, 3});
  dense_forward({&projection, 1}, input, {}, context);
  EXPECT_EQ(std::to_array(out), (std::array{321.5F, 654.25F, 0.0F}));
  EXPECT_THROW(dense_forward({&projection, 1}, input, {}, {}), Error);  // without a workspace

  dense_backward(dense, Tensor::dense(x, DType::kBFloat16, {1, 1, 2}),
                 Tensor::dense(out, DType::kFloat32, {1, 1, 3}), true, context);
  EXPECT_EQ(std::to_array(out), (std::array{41.0F, 52.0F, 63.0F}));
}

/// By the layout's description, and the PTX manual's table of mma.m16n8k16's A operand.
uint16_t read_weight(const std::vector<uint32_t>& words, int chunks, int row, int column) {
  const auto* pair = reinterpret_cast<const compressed::Cell*>(
      words.data() + compressed::pair_offset(row / 16, column / 128, chunks) / 4);
  const compressed::Cell& cell = pair[column / 64 % 2];
  const int k = column % 16;
  const uint32_t lane = row % 8 * 4 + k % 8 / 2;
  const uint32_t index = column % 64 / 16 * 8 + (k < 8 ? 0 : 4) + (row % 16 < 8 ? 0 : 2) + k % 2;
  const uint32_t* escapes = cell.count <= 3 ? cell.escapes : &words[cell.escapes[0]];
  for (int i = 0; i < cell.count; ++i) {
    if (escapes[i] >> 16 == (index << 5 | lane)) return escapes[i] & 0xFFFF;
  }
  const uint32_t word = std::rotl(cell.high[lane][index / 8], index % 8 < 4 ? 0 : 4);
  return ((word >> index % 4 * 8 & 0x87) + cell.base) << 8 | cell.low[index / 16][lane][index % 16];
}

TEST(Dense, CompressionKeepsEveryBit) {
  constexpr int kRows = 150;
  constexpr int kColumns = 333;
  std::seed_seq seed{1};  // NOLINT(cert-msc51-cpp): a failure must repeat
  std::mt19937 random(seed);
  std::vector<Bf16> values(int64_t{kRows} * kColumns);
  for (Bf16& value : values) value = to_bf16(std::normal_distribution<float>()(random));
  for (int i = 0; i < 100; ++i) values[i < 40 ? i : random() % values.size()].bits = random();

  const int64_t bytes = compressed_bytes(kRows, kColumns);
  std::vector<uint32_t> words(bytes / 4);
  const Tensor in = Tensor::dense(values.data(), DType::kBFloat16, {kRows, kColumns});
  const Tensor out = Tensor::dense(words.data(), DType::kUInt8, {bytes});
  ASSERT_TRUE(compress(in, out));
  for (int i = 0; i < kRows * kColumns; ++i)
    ASSERT_EQ(read_weight(words, 3, i / kColumns, i % kColumns), values[i].bits) << i;

  for (Bf16& value : values) value.bits = random();
  EXPECT_FALSE(compress(in, out));
}

}  // namespace
}  // namespace mxfour
