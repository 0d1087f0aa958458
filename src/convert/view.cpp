#include "convert/view.h"

#include <algorithm>

#include "convert/retype.h"
#include "core/fail.h"
#include "format/e8m0.h"
#include "format/ggml.h"

namespace mxfour::convert {
namespace {

/// A window of `tensor`, taken as rows of `pitch` bytes. The window's columns count bytes too.
void read_bytes(const io::Stored& tensor, int64_t pitch, Window window, uint8_t* out) {
  constexpr int64_t kWorthSkipping = 4096;  // a shorter gap costs less to read than a system call
  constexpr int64_t kChunkBytes = 1 << 18;
  const int64_t first = tensor.offset + window.row * pitch + window.column;
  if (window.columns == pitch) return tensor.file->read(first, window.size(), out);
  const int64_t step =
      pitch - window.columns < kWorthSkipping ? std::max<int64_t>(1, kChunkBytes / pitch) : 1;
  std::vector<uint8_t> chunk((step - 1) * pitch + window.columns);
  for (int64_t row = 0; row < window.rows; row += step) {
    const int64_t rows = std::min(step, window.rows - row);
    tensor.file->read(first + row * pitch, (rows - 1) * pitch + window.columns, chunk.data());
    for (int64_t i = 0; i < rows; ++i, out += window.columns)
      memcpy(out, chunk.data() + i * pitch, window.columns);
  }
}

Window in_bytes(Window window, const io::Type& type) {
  return {window.row, window.rows, type.bytes_of(window.column), type.bytes_of(window.columns)};
}

void check_scales(const io::Stored& tensor, Window window, const uint8_t* scales, int step) {
  const int64_t blocks = window.columns / ggml::kBlock;
  for (int64_t at = 0; at < window.rows * blocks; ++at) {
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the caller read them all
    if (scales[at * step] != e8m0::kNan) continue;
    fail(tensor.label(), "has scale byte 255 (NaN) in row ", window.row + at / blocks, ", block ",
         window.column / ggml::kBlock + at % blocks);
  }
}

bool holds_bytes(const io::Stored& tensor) {
  return tensor.type == io::kU8 || tensor.type == io::kI8 || tensor.type == io::kE8m0;
}

/// How many of `size` values share each of `count` scales, or 0 if no rule gives that count.
int64_t span_of(int64_t size, int64_t count, int64_t block) {
  if (count == 1) return std::max<int64_t>(size, 1);
  if (count == size) return 1;
  return count == ceil_div(size, block) ? block : 0;
}

}  // namespace

View stored_view(const io::Stored& tensor) {
  View view{tensor.label(), tensor.shape, tensor.type, {}};
  view.read = [tensor, pitch = tensor.type.bytes_of(view.columns())](Window window, uint8_t* out) {
    read_bytes(tensor, pitch, in_bytes(window, tensor.type), out);
    if (tensor.type == io::kMxfp4) check_scales(tensor, window, out, ggml::kMxfp4Bytes);
  };
  return view;
}

View packed_view(const io::Stored& codes, const io::Stored& scales) {
  const auto times = [&](int64_t factor) {
    io::Shape shape = scales.shape;
    if (!shape.empty()) shape.back() *= factor;
    return shape;
  };
  io::Shape blocked = scales.shape;
  blocked.push_back(mxfp4::kBlockBytes);
  if (!holds_bytes(codes) || !holds_bytes(scales) || scales.shape.empty() ||
      (codes.shape != blocked && codes.shape != times(mxfp4::kBlockBytes))) {
    fail(codes.label(), "is ", codes.type.name, " ", io::to_string(codes.shape), " beside ",
         scales.type.name, " scales ", io::to_string(scales.shape),
         "; MXFP4 has 16 bytes of codes for each scale byte");
  }
  const auto read = [codes, scales](Window window, uint8_t* out) {
    constexpr io::Type kCodes{"", mxfp4::kBlock, mxfp4::kBlockBytes};
    constexpr io::Type kScales{"", mxfp4::kBlock, 1};
    const int64_t blocks = window.size() / mxfp4::kBlock;
    const auto pairs = std::make_unique_for_overwrite<uint8_t[]>(blocks * mxfp4::kBlockBytes);
    const auto bytes = std::make_unique_for_overwrite<uint8_t[]>(blocks);
    const int64_t pitch = scales.shape.back();
    read_bytes(codes, pitch * mxfp4::kBlockBytes, in_bytes(window, kCodes), pairs.get());
    read_bytes(scales, pitch, in_bytes(window, kScales), bytes.get());
    check_scales(scales, window, bytes.get(), 1);
    for (int64_t at = 0; at < blocks; ++at)
      // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): read_bytes has filled every block
      ggml::pack_mxfp4(&pairs[at * mxfp4::kBlockBytes], bytes[at], out + at * ggml::kMxfp4Bytes);
  };
  return {codes.label(), times(mxfp4::kBlock), io::kMxfp4, read};
}

View fp8_view(const io::Stored& codes, const io::Stored& scales, BlockSize block) {
  const View values = converted(stored_view(codes), io::kF32);
  io::Stored grid = scales;
  if (grid.type == io::kU8) grid.type = io::kE8m0;
  if (grid.shape.size() < codes.shape.size()) grid.shape.resize(codes.shape.size(), 1);
  const View factors = converted(stored_view(grid), io::kF32);
  const BlockSize span{span_of(values.matrix_rows(), factors.matrix_rows(), block.rows),
                       span_of(values.columns(), factors.columns(), block.columns)};
  const bool is_single = io::elements_of(grid.shape) == 1;
  const bool has_matrices =
      codes.shape.size() >= 2 && grid.shape.size() == codes.shape.size() &&
      std::equal(codes.shape.begin(), codes.shape.end() - 2, grid.shape.begin());
  if (span.rows == 0 || span.columns == 0 || !(is_single || has_matrices)) {
    fail(scales.label(), "has shape ", io::to_string(scales.shape), ", which does not fit weights ",
         io::to_string(codes.shape), " in blocks of ", block.rows, " x ", block.columns);
  }

  const auto read = [values, factors, span, is_single](Window window, uint8_t* out) {
    values.read(window, out);
    const int64_t matrix = is_single ? 0 : window.row / values.matrix_rows();
    const int64_t top = window.row % values.matrix_rows();
    const Window needed{matrix * factors.matrix_rows() + top / span.rows,
                        (top + window.rows - 1) / span.rows - top / span.rows + 1, 0,
                        factors.columns()};
    const Buffer<float> all = decode(factors, needed);
    if (!are_finite(all.get(), needed.size()))
      fail(factors.label, "has a scale that is not finite (as a byte, 255)");
    for (int64_t row = 0; row < window.rows; ++row) {
      const float* own = &all[((top + row) / span.rows - top / span.rows) * needed.columns];
      float* line = reinterpret_cast<float*>(out) + row * window.columns;
      for (int64_t i = 0; i < window.columns;) {
        const int64_t index = (window.column + i) / span.columns;
        const int64_t end = std::min(window.columns, (index + 1) * span.columns - window.column);
        for (const float factor = own[index]; i < end; ++i) line[i] *= factor;
      }
    }
  };
  return {codes.label(), codes.shape, io::kF32, read};
}

}  // namespace mxfour::convert
