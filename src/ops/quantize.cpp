#include "mxfour/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "mxfour/weights.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

using mxfp4::kBlock;
using mxfp4::kBlockBytes;

/// Calls visit(index, pointer to its 32 elements) for every block of `values`.
template <class Byte, class Visit>
void for_each_block(const Arguments& arguments, const Tensor& values,
                    const mxfp4::View<Byte>& matrix, const Threads& threads, Visit visit) {
  constexpr int64_t kBlocksPerTask = 1024;
  void* data = arguments.dense("values", values, {DType::kBFloat16, DType::kFloat32},
                               {matrix.rows, matrix.blocks * kBlock});
  const int64_t blocks = matrix.rows * matrix.blocks;
  parallel_for(threads, ceil_div(blocks, kBlocksPerTask), [&](int64_t task) {
    for (int64_t i = task * kBlocksPerTask; i < std::min(blocks, (task + 1) * kBlocksPerTask);
         ++i) {
      if (values.dtype == DType::kBFloat16) {
        visit(i, static_cast<Bf16*>(data) + i * kBlock);
      } else {
        visit(i, static_cast<float*>(data) + i * kBlock);
      }
    }
  });
}

}  // namespace

void quantize(const Tensor& values, ScaleRule rule, const Tensor& codes, const Tensor& scales,
              const Threads& threads) {
  const Arguments arguments("quantize");
  const auto matrix = arguments.packed<uint8_t>(codes, scales);
  std::atomic<int64_t> bad_block = -1;
  for_each_block(arguments, values, matrix, threads, [&](int64_t i, const auto* source) {
    std::array<float, kBlock> block{};
    int not_finite = 0;
    for (int j = 0; j < kBlock; ++j) {
      block[j] = to_float(source[j]);
      not_finite += std::isfinite(block[j]) ? 0 : 1;
    }
    if (not_finite > 0) {
      bad_block = i;
    } else {
      matrix.scales[i] = mxfp4::encode_block(block, rule, matrix.codes + i * kBlockBytes);
    }
  });
  if (bad_block >= 0) {
    fail("quantize", "values must be finite, but row ", bad_block / matrix.blocks, ", block ",
         bad_block % matrix.blocks, " holds an infinity or a NaN");
  }
}

void dequantize(const Tensor& codes, const Tensor& scales, const Tensor& values,
                const Threads& threads) {
  const Arguments arguments("dequantize");
  validate("dequantize", codes, scales);
  const auto matrix = arguments.packed<const uint8_t>(codes, scales);
  for_each_block(arguments, values, matrix, threads, [&](int64_t i, auto* target) {
    std::array<float, kBlock> block{};
    mxfp4::decode_block(matrix.codes + i * kBlockBytes, matrix.scales[i], block);
    for (int j = 0; j < kBlock; ++j) assign(target[j], block[j]);
  });
}

}  // namespace mxfour
