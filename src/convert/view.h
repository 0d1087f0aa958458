// A tensor's values, apart from how a checkpoint stores them.
#pragma once

#include <optional>

#include "io/stored.h"

namespace mxfour::convert {

/// One thread's buffers, reused from piece to piece.
struct Scratch {
  std::vector<uint8_t> raw;
  std::vector<uint8_t> scales;
  std::vector<uint8_t> blocks;
  std::vector<float> wide;
  std::vector<float> values;
};

/// A range of the rows of all axes but the last.
struct Piece {
  int64_t first;
  int64_t rows;
};

struct View {
  /// What alternates between gate and up.
  enum class Pairs { kNone, kRows, kColumns };

  std::string name;
  io::Shape shape;
  io::Stored data;
  std::optional<io::Stored> scales{};  // if `data` is a checkpoint's MXFP4 codes
  bool transposed = false;             // in its last two axes
  Pairs pairs = Pairs::kNone;          // of this view's axes
  int side = 0;                        // which of each pair this is

  static View of(const io::Stored& tensor) { return {tensor.name, tensor.shape, tensor}; }

  /// From codes [..., blocks, 16] and scales [..., blocks], both U8.
  static View packed(std::string name, const io::Stored& codes, const io::Stored& scales);

  [[nodiscard]] io::Type type() const { return scales ? io::kMxfp4 : data.type; }
  [[nodiscard]] bool can_decode() const;
  [[nodiscard]] int64_t columns() const { return shape.empty() ? 1 : shape.back(); }

  /// Pieces small enough to hold, which depend on the shape alone.
  [[nodiscard]] int64_t pieces() const;
  [[nodiscard]] Piece piece(int64_t index) const;

  /// Fills `scratch.values`.
  void decode(Piece piece, Scratch& scratch) const;

  /// Fills `scratch.blocks` with values of this type, as GGUF stores them. Refuses a scale byte of
  /// 255, and a value that the type cannot hold.
  void encode(Piece piece, const io::Type& target, Scratch& scratch) const;
};

}  // namespace mxfour::convert
