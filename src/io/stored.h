// A tensor as it lies in a file of either format.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "io/file.h"

namespace mxfour::io {

constexpr int64_t kMaxTensors = 400'000;
constexpr int kMaxShards = 999;
constexpr size_t kMaxRank = 8;
constexpr size_t kMaxNameBytes = 200;
constexpr int64_t kMaxElements = int64_t{1} << 48;

struct Type {
  std::string_view name;
  int block;  // elements
  int bytes;  // of a block

  [[nodiscard]] int64_t bytes_of(int64_t elements) const { return elements / block * bytes; }
  bool operator==(const Type&) const = default;
};

constexpr Type kF32{"F32", 1, 4};
constexpr Type kF16{"F16", 1, 2};
constexpr Type kBf16{"BF16", 1, 2};
constexpr Type kU8{"U8", 1, 1};
constexpr Type kI8{"I8", 1, 1};
constexpr Type kI32{"I32", 1, 4};
constexpr Type kI64{"I64", 1, 8};
constexpr Type kE4m3{"F8_E4M3", 1, 1};
constexpr Type kE5m2{"F8_E5M2", 1, 1};
constexpr Type kE8m0{"F8_E8M0", 1, 1};
constexpr Type kQ8{"Q8_0", 32, 34};
constexpr Type kMxfp4{"MXFP4", 32, 17};  // in ggml's blocks

using Shape = std::vector<int64_t>;  // the slowest axis first

int64_t elements_of(const Shape& shape);
std::string to_string(const Shape& shape);

struct Stored {
  std::string name;
  Type type;
  Shape shape;
  std::shared_ptr<const InputFile> file;
  int64_t offset;

  [[nodiscard]] int64_t bytes() const { return type.bytes_of(elements_of(shape)); }

  /// "file: name", for errors.
  [[nodiscard]] std::string label() const { return file->name() + ": " + name; }
};

/// Throws unless one file's tensors are within the limits, within the file, and apart.
void check_extents(const std::vector<Stored>& tensors);

using Tensors = std::map<std::string, Stored>;

/// Refuses a name that is there already.
void add_all(Tensors& all, std::vector<Stored> more);

}  // namespace mxfour::io
