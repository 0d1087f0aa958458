#include "mxfour/weights.h"

#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "format/e8m0.h"
#include "format/tiles.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

template <class Byte>
MatrixShape shape_of(const mxfp4::View<Byte>& matrix, bool gated) {
  return {matrix.rows, matrix.blocks * mxfp4::kBlock, gated};
}

}  // namespace

// Layout::kRows is the checkpoint's codes followed by its scales.
int64_t prepared_bytes(const MatrixShape& shape, Layout layout) {
  check_shape("weights", shape);
  if (layout == Layout::kTiles) return tiles::matrix_bytes(shape);
  return shape.rows * shape.columns / mxfp4::kBlock * (mxfp4::kBlockBytes + 1);
}

void validate(std::string_view name, const Tensor& codes, const Tensor& scales) {
  const auto matrix = Arguments(name).packed<const uint8_t>(codes, scales);
  for (int64_t i = 0; i < matrix.rows * matrix.blocks; ++i) {
    const int scale = matrix.scales[i];
    if (scale <= mxfp4::kMaxSafeScale) continue;
    const float largest = mxfp4::largest_code(matrix.codes + i * mxfp4::kBlockBytes);
    if (std::isfinite(largest * e8m0::decode(scale))) continue;
    fail(name, "row ", i / matrix.blocks, ", block ", i % matrix.blocks, " has scale byte ", scale,
         scale == e8m0::kNan ? ", which means NaN; expected 0 to 254"
                             : ", under which its values overflow BF16; expected at most 252");
  }
}

void prepare(std::string_view name, const Tensor& codes, const Tensor& scales, bool gated,
             Layout layout, const Tensor& prepared, const Threads& threads) {
  const Arguments arguments(name);
  const auto matrix = arguments.packed<const uint8_t>(codes, scales);
  const MatrixShape shape = shape_of(matrix, gated);
  const int64_t bytes = prepared_bytes(shape, layout);
  auto* out = arguments.dense<uint8_t>("prepared", prepared, {DType::kUInt8}, {bytes});
  validate(name, codes, scales);

  if (layout == Layout::kRows) {
    std::copy_n(matrix.codes, codes.size(), out);
    std::copy_n(matrix.scales, scales.size(), out + codes.size());
    return;
  }
  const tiles::Scaling scaling = tiles::choose_scaling(matrix);
  parallel_for(threads, tiles::grid_of(shape).rows,
               [&](int64_t row) { tiles::write_row(matrix, gated, scaling.offset, row, out); });
  uint8_t* trailer = out + bytes - tiles::kTrailerBytes;
  std::fill_n(trailer, tiles::kTrailerBytes, 0);
  memcpy(trailer, &scaling, sizeof scaling);
}

void restore(const Tensor& prepared, bool gated, Layout layout, const Tensor& codes,
             const Tensor& scales, const Threads& threads) {
  const Arguments arguments("restore");
  const auto matrix = arguments.packed<uint8_t>(codes, scales);
  const MatrixShape shape = shape_of(matrix, gated);
  const int64_t usual = prepared_bytes(shape, layout);
  const int64_t trailer = usual - tiles::kTrailerBytes;
  const bool is_first_format =
      layout == Layout::kTiles && prepared.size() == trailer + tiles::kFirstTrailerBytes;
  const int64_t bytes = is_first_format ? prepared.size() : usual;
  const auto* in = arguments.dense<uint8_t>("prepared", prepared, {DType::kUInt8}, {bytes});

  if (layout == Layout::kRows) {
    std::copy_n(in, codes.size(), matrix.codes);
    std::copy_n(in + codes.size(), scales.size(), matrix.scales);
    return;
  }
  tiles::Scaling scaling{};
  memcpy(&scaling, in + trailer, sizeof scaling);
  parallel_for(threads, tiles::grid_of(shape).rows, [&](int64_t row) {
    tiles::read_row(in, gated, scaling.offset, row, matrix, is_first_format);
  });
}

}  // namespace mxfour
