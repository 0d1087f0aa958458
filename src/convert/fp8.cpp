#include "convert/fp8.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "convert/pieces.h"
#include "convert/retype.h"
#include "format/e4m3.h"
#include "format/e8m0.h"

namespace mxfour::convert {
namespace {

uint8_t scale_for(float value) {
  int exponent = 0;
  const float fraction = std::frexp(std::fabs(value) / e4m3::kMax, &exponent);
  const int byte = e8m0::kBias + exponent - (fraction == 0.5F ? 1 : 0);
  return value == 0 ? 1 : std::clamp(byte, 1, 254);
}

/// A scale's byte for each block.
struct Scales {
  int64_t block;
  int64_t columns;
  std::vector<uint8_t> bytes;

  /// Calls visit(value, its place in the window, its block's byte).
  template <class Visit>
  void for_each(const View& matrix, Window window, const Visit& visit) {
    const Buffer<float> values = decode(matrix, window);
    for (int64_t row = 0, at = 0; row < window.rows; ++row) {
      const int64_t first = (window.row + row) / block * columns;
      for (int64_t column = window.column; column < window.column + window.columns; ++column, ++at)
        visit(values[at], at, bytes[first + column / block]);
    }
  }
};

uint8_t code_of(float value, uint8_t scale) { return e4m3::encode(value / e8m0::decode(scale)); }

}  // namespace

std::optional<Fp8Views> as_exact_fp8(const View& matrix, int64_t block) {
  const io::Shape grid{ceil_div(matrix.matrix_rows(), block), ceil_div(matrix.columns(), block)};
  const auto scales =
      std::make_shared<Scales>(Scales{block, grid[1], std::vector<uint8_t>(grid[0] * grid[1], 1)});
  for_each_piece({&matrix, 1}, {}, [&](size_t, Window piece) {
    scales->for_each(matrix, piece, [](float value, int64_t, uint8_t& byte) {
      const std::atomic_ref shared(byte);
      for (uint8_t old = shared; std::fabs(value) > e4m3::kMax * e8m0::decode(old) && old < 254;) {
        if (shared.compare_exchange_weak(old, scale_for(value))) break;
      }
    });
  });
  std::atomic<bool> is_exact = true;
  for_each_piece({&matrix, 1}, {}, [&](size_t, Window piece) {
    if (!is_exact) return;
    scales->for_each(matrix, piece, [&](float value, int64_t, uint8_t byte) {
      if (e4m3::decode(code_of(value, byte)) * e8m0::decode(byte) != value) is_exact = false;
    });
  });
  if (!is_exact) return std::nullopt;

  const auto read_codes = [matrix, scales](Window window, uint8_t* out) {
    scales->for_each(matrix, window, [&](float value, int64_t at, uint8_t byte) {
      out[at] = code_of(value, byte);
    });
  };
  const auto read_scales = [scales](Window window, uint8_t* out) {
    for (int64_t row = window.row; row < window.row + window.rows; ++row)
      out = std::copy_n(&scales->bytes[row * scales->columns + window.column], window.columns, out);
  };
  return Fp8Views{{matrix.label, matrix.shape, io::kE4m3, read_codes},
                  {matrix.label, grid, io::kE8m0, read_scales}};
}

}  // namespace mxfour::convert
