// GGUF version 3, little-endian.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "io/stored.h"

namespace mxfour::io::gguf {

constexpr int64_t kAlignment = 32;
constexpr int64_t kMaxKeys = 65536;
constexpr int64_t kMaxHeaderBytes = int64_t{64} << 20;

enum class Kind : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

/// Held as the file holds it, so a vocabulary takes no more memory than it does disk.
struct Value {
  Kind kind;
  std::string bytes;

  static Value u16(uint16_t value);
  static Value u32(uint32_t value);
  static Value i32(int32_t value);
  static Value f32(float value);
  static Value boolean(bool value);
  static Value text(std::string_view value);
  static Value array(Kind items);

  /// Adds an item to an array.
  void append(const Value& item);

  [[nodiscard]] std::optional<int64_t> integer() const;
  [[nodiscard]] std::optional<float> real() const;

  /// Empty unless it is text.
  [[nodiscard]] std::string_view string() const;

  /// An array's items: their kind, their number (0 for any other value), and each in turn.
  [[nodiscard]] std::optional<Kind> items() const;
  [[nodiscard]] int64_t size() const;
  void for_each_item(const std::function<void(const Value&)>& visit) const;

  /// On one line, and shortened if it is long.
  [[nodiscard]] std::string describe() const;

  bool operator==(const Value&) const = default;
};

using Keys = std::vector<std::pair<std::string, Value>>;

const Value* find(const Keys& keys, std::string_view name);
void set(Keys& keys, const std::string& name, Value value);

struct File {
  Keys keys;
  Tensors tensors;
};

/// One file or, given the first of several shards, all of them.
File read(const Path& path);

/// "model.gguf" becomes "model-00001-of-00003.gguf" for index 0.
Path shard_path(const Path& whole, int index, int count);

/// Lays the tensors out in order, sets their offsets, and returns all that precedes the first.
std::string lay_out(const Keys& keys, std::span<Stored> tensors);

/// The number by which a file knows a type.
uint32_t type_id(const Type& type);

}  // namespace mxfour::io::gguf
