// The public API on its own, without PyTorch.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <vector>

#include "mxfour/error.h"
#include "mxfour/experts.h"
#include "mxfour/quantize.h"

namespace mxfour {
namespace {

constexpr int64_t kSize = 32;

uint16_t truncate(float value) { return std::bit_cast<uint32_t>(value) >> 16; }
float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

/// One expert whose gate is the identity, whose up is twice it, and whose down is half of it.
class Api : public testing::Test {
 protected:
  void SetUp() override {
    experts_.gate_up = diagonal({1, 2}, gate_up_);
    experts_.down = diagonal({0.5F}, down_);
    workspace_.resize(experts_workspace_bytes(experts_, 1, false));
    context_.workspace = workspace_;
  }

  static Weights diagonal(const std::vector<float>& factors, std::vector<uint8_t>& memory) {
    const int64_t parts = std::ssize(factors);
    const MatrixShape shape{parts * kSize, kSize, parts == 2};
    std::vector<float> values(shape.rows * kSize);
    for (int64_t row = 0; row < shape.rows; ++row) {
      values[row * kSize + row / parts] = factors[row % parts];
    }
    std::vector<uint8_t> bytes(prepared_bytes(shape, Layout::kRows));
    const Tensor codes = Tensor::dense(bytes.data(), DType::kUInt8, {shape.rows, kSize / 2});
    const Tensor scales = Tensor::dense(&bytes[codes.size()], DType::kUInt8, {shape.rows, 1});
    quantize(Tensor::dense(values.data(), DType::kFloat32, {shape.rows, kSize}),
             ScaleRule::kLeastError, codes, scales);
    memory.resize(bytes.size());
    prepare("weight", codes, scales, shape.gated, Layout::kRows,
            Tensor::dense(memory.data(), DType::kUInt8, {std::ssize(memory)}));
    return {Tensor::dense(memory.data(), DType::kUInt8, {1, std::ssize(memory)}), shape};
  }

  void run() {
    const Routing routing{Tensor::dense(&id_, DType::kInt32, {1, 1}),
                          Tensor::dense(&weight_, DType::kFloat32, {1, 1})};
    experts_forward(experts_, x_, routing, Tensor::dense(out_.data(), DType::kBFloat16, {1, kSize}),
                    Tensor::dense(&status_, DType::kInt32, {1}), std::nullopt, context_);
  }

  std::string error() {
    try {
      run();
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  }

  std::vector<uint8_t> gate_up_;
  std::vector<uint8_t> down_;
  std::vector<std::byte> workspace_;
  std::vector<uint16_t> in_ = std::vector<uint16_t>(kSize + 1);
  std::vector<uint16_t> out_ = std::vector<uint16_t>(kSize);
  Tensor x_ = Tensor::dense(in_.data(), DType::kBFloat16, {1, kSize});
  int32_t id_ = 0;
  int32_t status_ = 0;
  float weight_ = 0.25F;
  Experts experts_;
  Context context_;
};

TEST_F(Api, RunsABlockOnEveryKernelFamily) {
  for (int i = 0; i < kSize; ++i) in_[i] = truncate(static_cast<float>(i - 16) / 4);
  for (const std::string& kernels : available_kernels({})) {
    context_.kernels = kernels;
    out_.assign(kSize, 0xFFFF);
    run();
    for (int i = 0; i < kSize; ++i) {
      const double x = widen(in_[i]);
      const double expected = 0.25 * x * x / (1 + std::exp(-x));
      EXPECT_NEAR(widen(out_[i]), expected, expected / 256) << kernels;
    }
  }
  EXPECT_EQ(status_, 0);
}

TEST_F(Api, NamesWhatIsWrong) {
  context_.kernels = "sm90";
  EXPECT_EQ(error().find("experts: kernels on cpu must be "), 0);
  context_.workspace = {};
  EXPECT_EQ(error().find("experts: workspace must have at least "), 0);
  x_.data = &in_[1];
  EXPECT_EQ(error(), "experts: x must have contiguous rows that start on 16-byte boundaries");
  x_.device = {1};
  EXPECT_EQ(error(), "experts: x must be on cpu, got cuda:1");
  experts_.recipe = Recipe::kGptOss;
  EXPECT_EQ(error(), "experts: limit must be positive, got 0");
  experts_.down.shape.rows = 64;
  EXPECT_EQ(error(), "experts: down must be 32 x 32 to follow gate_up, got 64 x 32");
}

}  // namespace
}  // namespace mxfour
