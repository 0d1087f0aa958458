#include <algorithm>
#include <bit>
#include <set>

#include "core/fail.h"
#include "format/bits.h"
#include "io/gguf.h"

namespace mxfour::io::gguf {
namespace {

constexpr size_t kMaxAxes = 4;

constexpr std::pair<uint32_t, Type> kTypes[] = {{0, kF32},
                                                {1, kF16},
                                                {2, {"Q4_0", 32, 18}},
                                                {3, {"Q4_1", 32, 20}},
                                                {6, {"Q5_0", 32, 22}},
                                                {7, {"Q5_1", 32, 24}},
                                                {8, kQ8},
                                                {10, {"Q2_K", 256, 84}},
                                                {11, {"Q3_K", 256, 110}},
                                                {12, {"Q4_K", 256, 144}},
                                                {13, {"Q5_K", 256, 176}},
                                                {14, {"Q6_K", 256, 210}},
                                                {15, {"Q8_K", 256, 292}},
                                                {16, {"IQ2_XXS", 256, 66}},
                                                {17, {"IQ2_XS", 256, 74}},
                                                {18, {"IQ3_XXS", 256, 98}},
                                                {19, {"IQ1_S", 256, 50}},
                                                {20, {"IQ4_NL", 32, 18}},
                                                {21, {"IQ3_S", 256, 110}},
                                                {22, {"IQ2_S", 256, 82}},
                                                {23, {"IQ4_XS", 256, 136}},
                                                {24, kI8},
                                                {25, {"I16", 1, 2}},
                                                {26, kI32},
                                                {27, kI64},
                                                {28, {"F64", 1, 8}},
                                                {29, {"IQ1_M", 256, 56}},
                                                {30, kBf16},
                                                {34, {"TQ1_0", 256, 54}},
                                                {35, {"TQ2_0", 256, 66}},
                                                {39, kMxfp4}};

/// Reads the header in order, and never allocates for a size that the file does not have.
class Cursor {
 public:
  explicit Cursor(const InputFile& file) : file_(&file) {}

  [[nodiscard]] int64_t at() const { return at_; }

  void skip(uint64_t count, uint64_t each = 1) {
    if (count > (kMaxHeaderBytes - at_) / each) {
      fail(file_->name(), "has a header beyond the limit of ", kMaxHeaderBytes >> 20, " MiB");
    }
    at_ += static_cast<int64_t>(count * each);
    if (at_ > file_->size()) fail(file_->name(), "is truncated within its header");
  }

  template <class T>
  T next() {
    skip(sizeof(T));
    const int64_t from = at_ - int64_t{sizeof(T)};
    if (at_ > window_at_ + std::ssize(window_)) {
      window_ = file_->read(from, std::min<int64_t>(65536, file_->size() - from));
      window_at_ = from;
    }
    T value{};
    memcpy(&value, window_.data() + (from - window_at_), sizeof value);
    return value;
  }

  std::string name() {
    const auto length = next<uint64_t>();
    if (length > kMaxNameBytes)
      fail(file_->name(), "has a name beyond the limit of ", kMaxNameBytes, " bytes");
    skip(length);
    return file_->read(at_ - static_cast<int64_t>(length), static_cast<int64_t>(length));
  }

  Value value(const std::string& key) {
    const auto kind = next<Kind>();
    const int64_t begin = at_;
    const Kind item = kind == Kind::kArray ? next<Kind>() : kind;
    const uint64_t count = kind == Kind::kArray ? next<uint64_t>() : 1;
    constexpr int kSizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (item == Kind::kArray)
      fail(file_->name(), key, " is an array of arrays, which is not supported");
    if (item > Kind::kF64)
      fail(file_->name(), key, " has the unknown type ", static_cast<uint32_t>(item));
    if (item == Kind::kString) {
      for (uint64_t i = 0; i < count; ++i) skip(next<uint64_t>());
    } else {
      skip(count, kSizes[static_cast<uint32_t>(item)]);
    }
    return {kind, file_->read(begin, at_ - begin)};
  }

 private:
  const InputFile* file_;
  int64_t at_ = 0;
  std::string window_;
  int64_t window_at_ = 0;
};

Stored read_record(Cursor& cursor, const std::shared_ptr<const InputFile>& file) {
  Stored tensor{cursor.name(), {}, {}, file, 0};
  const auto axes = cursor.next<uint32_t>();
  if (axes > kMaxAxes) fail(tensor.label(), "has ", axes, " axes, and the most is ", kMaxAxes);
  for (uint32_t i = 0; i < axes; ++i)
    tensor.shape.insert(tensor.shape.begin(), cursor.next<int64_t>());
  const auto id = cursor.next<uint32_t>();
  const auto* known = std::find_if(std::begin(kTypes), std::end(kTypes),
                                   [&](const auto& t) { return t.first == id; });
  if (known == std::end(kTypes)) {
    const bool is_retired = id == 4 || id == 5 || (id >= 31 && id <= 38);
    fail(tensor.label(), "has the ", is_retired ? "retired" : "unknown", " tensor type ", id);
  }
  tensor.type = known->second;
  tensor.offset = cursor.next<int64_t>();
  return tensor;
}

int64_t integer_key(const Path& path, const Keys& keys, const std::string& name, int64_t usual) {
  const Value* value = find(keys, name);
  if (value == nullptr) return usual;
  if (!value->integer()) fail(path.native(), name, " must be an integer");
  return value->integer().value_or(usual);
}

/// Adds its tensors to the others, and returns its keys.
Keys read_one(const Path& path, Tensors& all) {
  const auto file = std::make_shared<const InputFile>(path);
  if (file->size() < 4 || file->read(0, 4) != "GGUF") fail(file->name(), "is not a GGUF file");
  Cursor cursor(*file);
  cursor.skip(4);
  if (const auto version = cursor.next<uint32_t>(); version != 2 && version != 3) {
    fail(file->name(), "has GGUF version ", version, "; only 2 and 3, little-endian, are read");
  }
  const auto tensor_count = cursor.next<uint64_t>();
  const auto key_count = cursor.next<uint64_t>();
  if (tensor_count > kMaxTensors - all.size() || key_count > kMaxKeys) {
    fail(file->name(), "has more than the limit of ", kMaxTensors, " tensors or ", kMaxKeys,
         " keys");
  }

  Keys keys;
  std::set<std::string> seen;
  while (keys.size() < key_count) {
    const std::string name = cursor.name();
    if (!seen.insert(name).second) fail(file->name(), name, " appears twice");
    keys.emplace_back(name, cursor.value(name));
  }
  std::vector<Stored> tensors;
  while (tensors.size() < tensor_count) tensors.push_back(read_record(cursor, file));

  const int64_t alignment = integer_key(path, keys, "general.alignment", kAlignment);
  if (alignment > kMaxHeaderBytes || alignment < 1 || !std::has_single_bit<uint64_t>(alignment)) {
    fail(file->name(), "general.alignment must be a power of two, got ", alignment);
  }
  for (Stored& tensor : tensors) {
    if (tensor.offset < 0 || tensor.offset > 8 * kMaxElements || tensor.offset % alignment != 0) {
      fail(tensor.label(), "has an offset that is too large or not aligned");
    }
    tensor.offset += round_up(cursor.at(), alignment);
  }
  check_extents(tensors);
  add_all(all, std::move(tensors));
  return keys;
}

}  // namespace

uint32_t type_id(const Type& type) {
  for (const auto& [id, known] : kTypes) {
    if (known == type) return id;
  }
  fail("GGUF", "there is no tensor type ", type.name);
}

File read(const Path& path) {
  File whole;
  whole.keys = read_one(path, whole.tensors);
  const int64_t count = integer_key(path, whole.keys, "split.count", 1);
  if (count <= 1) return whole;
  if (count > kMaxShards) fail(path.native(), "has more than the limit of ", kMaxShards, " shards");

  const std::string suffix = shard_path("", 0, static_cast<int>(count));
  const std::string& name = path.native();
  if (!name.ends_with(suffix))
    fail(name, "is one of several shards; name the first, which ends in ", suffix);
  const Path stem = name.substr(0, name.size() - suffix.size()) + ".gguf";
  for (int index = 1; index < count; ++index) {
    const Path shard = shard_path(stem, index, static_cast<int>(count));
    if (integer_key(shard, read_one(shard, whole.tensors), "split.no", -1) != index) {
      fail(shard.native(), "is not shard ", index + 1, " by its own keys");
    }
  }
  const int64_t found = std::ssize(whole.tensors);
  if (const int64_t listed = integer_key(path, whole.keys, "split.tensors.count", found);
      listed != found) {
    fail(name, "lists ", listed, " tensors, and its shards hold ", found);
  }
  return whole;
}

}  // namespace mxfour::io::gguf
