// Runs one token through the first layer's experts of a gpt-oss checkpoint, on the CPU.
//
//   expert_block FOLDER
#include <mxfour/checkpoint.h>
#include <mxfour/error.h>
#include <mxfour/experts.h>

#include <bit>
#include <iostream>

namespace {

using mxfour::DType;
using mxfour::Tensor;

float widen(uint16_t bf16) { return std::bit_cast<float>(uint32_t{bf16} << 16); }

template <class T>
std::vector<T> read(const mxfour::Checkpoint& checkpoint, const std::string& name,
                    const std::string& type, const std::vector<int64_t>& shape) {
  const mxfour::Checkpoint::Entry entry = checkpoint.entry(name);
  if (entry.type != type || entry.shape != shape)
    throw mxfour::Error(name + " does not have gpt-oss's type and shape");
  std::vector<T> values(entry.bytes / sizeof(T));
  checkpoint.read(name, 0, std::as_writable_bytes(std::span(values)));
  return values;
}

/// One projection of every expert. The library keeps only views, so this owns the memory.
class Projection {
 public:
  Projection(const mxfour::Checkpoint& checkpoint, const std::string& name, bool gated) {
    const std::vector<int64_t> sides = checkpoint.entry(name + "_scales").shape;
    const int64_t count = sides.at(0);
    const int64_t rows = sides.at(1);
    const int64_t blocks = sides.at(2);
    auto codes = read<uint8_t>(checkpoint, name + "_blocks", "U8", {count, rows, blocks, 16});
    auto scales = read<uint8_t>(checkpoint, name + "_scales", "U8", {count, rows, blocks});
    for (const uint16_t value : read<uint16_t>(checkpoint, name + "_bias", "BF16", {count, rows}))
      biases_.push_back(widen(value));

    const mxfour::MatrixShape shape{rows, 32 * blocks, gated};
    const int64_t bytes = mxfour::prepared_bytes(shape, mxfour::Layout::kRows);
    prepared_.resize(count * bytes);
    for (int64_t e = 0; e < count; ++e) {
      mxfour::prepare(
          name, Tensor::dense(&codes[e * rows * blocks * 16], DType::kUInt8, {rows, blocks * 16}),
          Tensor::dense(&scales[e * rows * blocks], DType::kUInt8, {rows, blocks}), gated,
          mxfour::Layout::kRows, Tensor::dense(&prepared_[e * bytes], DType::kUInt8, {bytes}));
    }
    weights = {Tensor::dense(prepared_.data(), DType::kUInt8, {count, bytes}), shape};
    bias = Tensor::dense(biases_.data(), DType::kFloat32, {count, rows});
  }

  mxfour::Weights weights;
  Tensor bias;

 private:
  std::vector<uint8_t> prepared_;
  std::vector<float> biases_;
};

void run(const char* folder) {
  const mxfour::Checkpoint checkpoint(folder);
  const Projection gate_up(checkpoint, "model.layers.0.mlp.experts.gate_up_proj", true);
  const Projection down(checkpoint, "model.layers.0.mlp.experts.down_proj", false);
  mxfour::Experts experts;
  experts.gate_up = gate_up.weights;
  experts.gate_up_bias = gate_up.bias;
  experts.down = down.weights;
  experts.down_bias = down.bias;
  experts.recipe = mxfour::Recipe::kGptOss;
  experts.limit = 7;

  // A row of ones goes to experts 0 and 1.
  const int64_t hidden = down.weights.shape.rows;
  std::vector<uint16_t> x(hidden, 0x3F80);
  std::vector<uint16_t> y(hidden);
  int32_t ids[] = {0, 1};
  float shares[] = {0.75F, 0.25F};
  int32_t status = 0;
  std::vector<std::byte> workspace(mxfour::experts_workspace_bytes(experts, 2, false));
  mxfour::Context context;
  context.workspace = workspace;
  mxfour::experts_forward(
      experts, Tensor::dense(x.data(), DType::kBFloat16, {1, hidden}),
      {Tensor::dense(ids, DType::kInt32, {1, 2}), Tensor::dense(shares, DType::kFloat32, {1, 2})},
      Tensor::dense(y.data(), DType::kBFloat16, {1, hidden}),
      Tensor::dense(&status, DType::kInt32, {1}), std::nullopt, context);
  for (const uint16_t value : y) std::cout << widen(value) << '\n';
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count != 2) throw mxfour::Error("give the folder of a gpt-oss");
    run(words[1]);
  } catch (const std::exception& error) {
    std::cerr << "expert_block: " << error.what() << '\n';
    return 1;
  }
}
