// A tensor's values, apart from how a checkpoint stores them.
//
// A view holds no values. It reads a window of them on request, from a file or from other views, so
// a conversion is a few of these functions composed, and runs in the memory of one window.
#pragma once

#include <functional>

#include "io/stored.h"

namespace mxfour::convert {

/// Rows count through all axes but the last. A window lies within one matrix of the last two axes,
/// and its columns are whole blocks of the view's type.
struct Window {
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;

  [[nodiscard]] int64_t size() const { return rows * columns; }
};

/// Not zeroed.
template <class T>
using Buffer = std::unique_ptr<T[]>;

struct View {
  std::string label;  // "file: tensor", for errors
  io::Shape shape;
  io::Type type;
  std::function<void(Window, uint8_t*)> read;  // row after row, in GGUF's blocks; thread-safe

  [[nodiscard]] int64_t columns() const { return shape.empty() ? 1 : shape.back(); }
  [[nodiscard]] int64_t matrix_rows() const { return shape.size() < 2 ? 1 : shape.end()[-2]; }
  [[nodiscard]] int64_t bytes() const { return type.bytes_of(io::elements_of(shape)); }

  [[nodiscard]] Buffer<uint8_t> fetch(Window window) const {
    auto bytes = std::make_unique_for_overwrite<uint8_t[]>(type.bytes_of(window.size()));
    read(window, bytes.get());
    return bytes;
  }
};

/// MXFP4 views refuse scale byte 255 as they come to it.
View stored_view(const io::Stored& tensor);

/// MXFP4 from a checkpoint's scales [..., blocks] and codes [..., blocks, 16] or [..., 16 blocks].
View packed_view(const io::Stored& codes, const io::Stored& scales);

struct BlockSize {
  int64_t rows;
  int64_t columns;
};

/// F32 from FP8 codes and their multipliers: one in all, or one for each matrix, row, column or
/// block.
View fp8_view(const io::Stored& codes, const io::Stored& scales, BlockSize block);

}  // namespace mxfour::convert
