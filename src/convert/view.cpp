#include "convert/view.h"

#include <algorithm>

#include "core/fail.h"
#include "format/bf16.h"
#include "format/e8m0.h"
#include "format/ggml.h"

namespace mxfour::convert {
namespace {

using io::Type;

constexpr int64_t kPieceValues = int64_t{1} << 21;
constexpr int64_t kMaxColumns = int64_t{1} << 24;

int64_t matrix_rows(const View& view) { return view.shape.size() < 2 ? 1 : view.shape.end()[-2]; }
int64_t piece_rows(const View& view) { return std::max<int64_t>(1, kPieceValues / view.columns()); }
int64_t step_of(const View& view, View::Pairs axis) { return view.pairs == axis ? 2 : 1; }

template <class T>
T* sized(std::vector<T>& buffer, int64_t count) {
  if (std::ssize(buffer) < count) buffer.resize(count);
  return buffer.data();
}

uint8_t* read(const io::Stored& tensor, int64_t first, int64_t count,
              std::vector<uint8_t>& buffer) {
  const int64_t bytes = tensor.type.bytes_of(count);
  tensor.file->read(tensor.offset + tensor.type.bytes_of(first), bytes, sized(buffer, bytes));
  return buffer.data();
}

uint16_t half_at(const uint8_t* bytes, int64_t index) {
  uint16_t half = 0;
  memcpy(&half, bytes + 2 * index, sizeof half);
  return half;
}

void widen(const Type& type, const uint8_t* bytes, int64_t count, float* values) {
  if (type == io::kF32) {
    memcpy(values, bytes, count * sizeof(float));
  } else if (type == io::kBf16) {
    for (int64_t i = 0; i < count; ++i) values[i] = low_bf16(half_at(bytes, i));
  } else if (type == io::kF16) {
    for (int64_t i = 0; i < count; ++i) values[i] = f16::decode(half_at(bytes, i));
  } else if (type == io::kQ8) {
    for (int64_t i = 0; i < count; i += ggml::kBlock)
      ggml::decode_q8(bytes + type.bytes_of(i), values + i);
  } else {
    for (int64_t i = 0; i < count; i += ggml::kBlock) {
      uint8_t codes[mxfp4::kBlockBytes];
      const uint8_t scale = ggml::unpack_mxfp4(bytes + i / ggml::kBlock * ggml::kMxfp4Bytes, codes);
      mxfp4::decode_block(codes, scale, std::span<float, mxfp4::kBlock>(values + i, mxfp4::kBlock));
    }
  }
}

/// Returns the index of the first value, or block's first value, that does not fit, or else -1.
template <class Encode>
int64_t narrow_to_halves(const float* values, int64_t count, uint8_t* bytes, uint16_t infinity,
                         Encode encode) {
  for (int64_t i = 0; i < count; ++i) {
    const uint16_t half = encode(values[i]);
    if ((half & 0x7FFF) == infinity && std::isfinite(values[i])) return i;
    memcpy(bytes + 2 * i, &half, sizeof half);
  }
  return -1;
}

bool encode_mxfp4(const float* values, uint8_t* block) {
  const std::span<const float, mxfp4::kBlock> span(values, mxfp4::kBlock);
  if (!std::all_of(span.begin(), span.end(), [](float v) { return std::isfinite(v); }))
    return false;
  uint8_t codes[mxfp4::kBlockBytes];
  ggml::pack_mxfp4(codes, mxfp4::encode_block(span, ScaleRule::kLeastError, codes), block);
  return true;
}

int64_t narrow(const Type& type, const float* values, int64_t count, uint8_t* bytes) {
  if (type == io::kF32) {
    memcpy(bytes, values, count * sizeof(float));
    return -1;
  }
  if (type == io::kF16)
    return narrow_to_halves(values, count, bytes, f16::kInfinity,
                            [](float v) { return f16::encode(v); });
  if (type == io::kBf16)
    return narrow_to_halves(values, count, bytes, 0x7F80, [](float v) { return to_bf16(v).bits; });
  const auto encode = type == io::kQ8 ? ggml::encode_q8 : encode_mxfp4;
  for (int64_t i = 0; i < count; i += ggml::kBlock) {
    if (encode(values + i, bytes + i / ggml::kBlock * type.bytes)) continue;
    const auto by_magnitude = [](float a, float b) { return to_bits(a) << 1 < to_bits(b) << 1; };
    return std::max_element(values + i, values + i + ggml::kBlock, by_magnitude) - values;
  }
  return -1;
}

/// Fills `scratch.blocks` from a view that is MXFP4 already.
void read_mxfp4(const View& view, Piece piece, Scratch& scratch) {
  const int64_t blocks = view.columns() / ggml::kBlock;  // in a row
  if (view.scales) {
    const int64_t step = step_of(view, View::Pairs::kRows);
    const int64_t first = piece.first * step * blocks;
    const int64_t count = piece.rows * step * blocks;
    const uint8_t* codes =
        read(view.data, first * mxfp4::kBlockBytes, count * mxfp4::kBlockBytes, scratch.raw);
    const uint8_t* scales = read(*view.scales, first, count, scratch.scales);
    uint8_t* out = sized(scratch.blocks, piece.rows * blocks * ggml::kMxfp4Bytes);
    for (int64_t row = view.side; row < piece.rows * step; row += step) {
      for (int64_t at = row * blocks; at < (row + 1) * blocks; ++at, out += ggml::kMxfp4Bytes) {
        ggml::pack_mxfp4(codes + at * mxfp4::kBlockBytes, scales[at], out);
      }
    }
  } else {
    read(view.data, piece.first * view.columns(), piece.rows * view.columns(), scratch.blocks);
  }
  for (int64_t at = 0; at < piece.rows * blocks; ++at) {
    if (scratch.blocks[at * ggml::kMxfp4Bytes] != e8m0::kNan) continue;
    const int64_t row = (piece.first + at / blocks) * step_of(view, View::Pairs::kRows) + view.side;
    fail(view.scales.value_or(view.data).label(), "has scale byte 255 (NaN) in row ", row,
         ", block ", at % blocks);
  }
}

/// A piece lies within one matrix, so it is a range of each of that matrix's stored rows.
void decode_transposed(const View& view, Piece piece, Scratch& scratch) {
  const int64_t step = step_of(view, View::Pairs::kRows);
  const int64_t columns = view.columns();
  const int64_t pitch = matrix_rows(view) * step;
  const int64_t first =
      piece.first / matrix_rows(view) * columns * pitch + piece.first % matrix_rows(view) * step;
  const int64_t count = piece.rows * step;
  constexpr int64_t kTile = 16;  // columns, so that writes fill whole cache lines
  float* wide = sized(scratch.wide, kTile * count);
  for (int64_t column = 0; column < columns; column += kTile) {
    const int64_t width = std::min(kTile, columns - column);
    for (int64_t i = 0; i < width; ++i) {
      widen(view.data.type, read(view.data, first + (column + i) * pitch, count, scratch.raw),
            count, wide + i * count);
    }
    for (int64_t row = 0; row < piece.rows; ++row) {
      float* out = scratch.values.data() + row * columns + column;
      for (int64_t i = 0; i < width; ++i) out[i] = wide[i * count + row * step + view.side];
    }
  }
}

}  // namespace

View View::packed(std::string name, const io::Stored& codes, const io::Stored& scales) {
  io::Shape shape = scales.shape;
  shape.push_back(mxfp4::kBlockBytes);
  if (codes.type != io::kU8 || scales.type != io::kU8 || scales.shape.empty() ||
      codes.shape != shape) {
    fail(codes.label(), "must be U8 ", io::to_string(shape), " beside U8 scales, got ",
         codes.type.name, " ", io::to_string(codes.shape), " and ", scales.type.name);
  }
  shape.pop_back();
  shape.back() *= mxfp4::kBlock;
  return {std::move(name), shape, codes, scales};
}

bool View::can_decode() const {
  const auto known = {io::kF32, io::kF16, io::kBf16, io::kQ8, io::kMxfp4};
  return std::find(known.begin(), known.end(), type()) != known.end();
}

int64_t View::pieces() const {
  const int64_t elements = io::elements_of(shape);
  if (elements == 0) return 0;
  if (columns() > kMaxColumns)
    fail(data.label(), "has rows beyond the limit of ", kMaxColumns, " values");
  return elements / columns() / matrix_rows(*this) *
         ceil_div(matrix_rows(*this), piece_rows(*this));
}

Piece View::piece(int64_t index) const {
  const int64_t rows = matrix_rows(*this);
  const int64_t each = ceil_div(rows, piece_rows(*this));  // matrix
  const int64_t within = index % each * piece_rows(*this);
  return {index / each * rows + within, std::min(piece_rows(*this), rows - within)};
}

void View::decode(Piece piece, Scratch& scratch) const {
  const int64_t count = piece.rows * columns();
  float* values = sized(scratch.values, count);
  if (!can_decode()) fail(data.label(), "has type ", type().name, ", which cannot be decoded");
  if (type() == io::kMxfp4) {
    read_mxfp4(*this, piece, scratch);
    widen(io::kMxfp4, scratch.blocks.data(), count, values);
  } else if (transposed) {
    decode_transposed(*this, piece, scratch);
  } else if (pairs == Pairs::kColumns) {
    float* wide = sized(scratch.wide, 2 * count);
    widen(type(), read(data, 2 * piece.first * columns(), 2 * count, scratch.raw), 2 * count, wide);
    for (int64_t i = 0; i < count; ++i) values[i] = wide[2 * i + side];
  } else {
    widen(type(), read(data, piece.first * columns(), count, scratch.raw), count, values);
  }
}

void View::encode(Piece piece, const Type& target, Scratch& scratch) const {
  const int64_t count = piece.rows * columns();
  if (target == type() && target == io::kMxfp4) return read_mxfp4(*this, piece, scratch);
  if (target == type() && !transposed && pairs == Pairs::kNone) {
    read(data, piece.first * columns(), count, scratch.blocks);
    return;
  }
  decode(piece, scratch);
  const float* values = scratch.values.data();
  if (const int64_t at =
          narrow(target, values, count, sized(scratch.blocks, target.bytes_of(count)));
      at >= 0) {
    fail(data.label(), "holds ", values[at], ", which overflows ", target.name);
  }
}

}  // namespace mxfour::convert
