// Values, and writing. Reading is in gguf_reader.cpp.
#include "io/gguf.h"

#include <algorithm>
#include <bit>
#include <iomanip>
#include <sstream>

#include "core/fail.h"
#include "format/bits.h"

namespace mxfour::io::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T value_at(const std::string& bytes, size_t offset = 0) {
  T value{};
  memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

}  // namespace

Value Value::u16(uint16_t value) { return {Kind::kU16, bytes_of(value)}; }
Value Value::u32(uint32_t value) { return {Kind::kU32, bytes_of(value)}; }
Value Value::i32(int32_t value) { return {Kind::kI32, bytes_of(value)}; }
Value Value::f32(float value) { return {Kind::kF32, bytes_of(value)}; }
Value Value::boolean(bool value) { return {Kind::kBool, bytes_of(value)}; }
Value Value::text(std::string_view value) {
  return {Kind::kString, bytes_of<uint64_t>(value.size()).append(value)};
}
Value Value::array(Kind items) { return {Kind::kArray, bytes_of(items) + bytes_of<uint64_t>(0)}; }

void Value::append(const Value& item) {
  bytes.replace(4, 8, bytes_of(value_at<uint64_t>(bytes, 4) + 1));
  bytes += item.bytes;
}

std::optional<int64_t> Value::integer() const {
  switch (kind) {
    case Kind::kU8: return value_at<uint8_t>(bytes);
    case Kind::kI8: return value_at<int8_t>(bytes);
    case Kind::kU16: return value_at<uint16_t>(bytes);
    case Kind::kI16: return value_at<int16_t>(bytes);
    case Kind::kU32: return value_at<uint32_t>(bytes);
    case Kind::kI32: return value_at<int32_t>(bytes);
    case Kind::kU64:
    case Kind::kI64: return value_at<int64_t>(bytes);
    default: return std::nullopt;
  }
}

std::optional<float> Value::real() const {
  return kind == Kind::kF32 ? std::optional(value_at<float>(bytes)) : std::nullopt;
}

std::string_view Value::string() const {
  return kind == Kind::kString ? std::string_view(bytes).substr(8) : "";
}

std::optional<Kind> Value::items() const {
  return kind == Kind::kArray ? std::optional(value_at<Kind>(bytes)) : std::nullopt;
}

int64_t Value::size() const { return kind == Kind::kArray ? value_at<int64_t>(bytes, 4) : 0; }

void Value::for_each_item(const std::function<void(const Value&)>& visit) const {
  constexpr size_t kFirst = 12;
  for (size_t at = kFirst; kind == Kind::kArray && at < bytes.size();) {
    const auto item = value_at<Kind>(bytes);
    const size_t length = item == Kind::kString ? 8 + value_at<uint64_t>(bytes, at)
                                                : (bytes.size() - kFirst) / size();
    visit({item, bytes.substr(at, length)});
    at += length;
  }
}

std::string Value::describe() const {
  constexpr size_t kLongest = 100;
  std::ostringstream text;
  switch (kind) {
    case Kind::kF32: text << value_at<float>(bytes); break;
    case Kind::kF64: text << value_at<double>(bytes); break;
    case Kind::kBool: text << (bytes[0] != 0 ? "true" : "false"); break;
    case Kind::kU64: text << value_at<uint64_t>(bytes); break;
    case Kind::kArray: text << "(" << value_at<uint64_t>(bytes, 4) << " items)"; break;
    case Kind::kString:
      if (bytes.size() - 8 <= kLongest && bytes.find('\n', 8) == std::string::npos)
        return bytes.substr(8);
      text << "(" << bytes.size() - 8 << " bytes of text)";
      break;
    default: text << integer().value_or(0);
  }
  return text.str();
}

const Value* find(const Keys& keys, std::string_view name) {
  const auto found =
      std::find_if(keys.begin(), keys.end(), [&](const auto& key) { return key.first == name; });
  return found == keys.end() ? nullptr : &found->second;
}

void set(Keys& keys, const std::string& name, Value value) {
  const auto found =
      std::find_if(keys.begin(), keys.end(), [&](const auto& key) { return key.first == name; });
  (found == keys.end() ? keys.emplace_back(name, Value{}) : *found).second = std::move(value);
}

Path shard_path(const Path& whole, int index, int count) {
  std::ostringstream name;
  name << whole.stem().native() << std::setfill('0') << "-" << std::setw(5) << index + 1 << "-of-"
       << std::setw(5) << count << ".gguf";
  return whole.parent_path() / name.str();
}

std::string lay_out(const Keys& keys, std::span<Stored> tensors) {
  std::string header = "GGUF" + bytes_of<uint32_t>(3) + bytes_of<uint64_t>(tensors.size()) +
                       bytes_of<uint64_t>(keys.size());
  for (const auto& [name, value] : keys) {
    header.append(Value::text(name).bytes).append(bytes_of(value.kind)).append(value.bytes);
  }
  int64_t offset = 0;
  for (Stored& tensor : tensors) {
    header.append(Value::text(tensor.name).bytes).append(bytes_of<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) header += bytes_of(tensor.shape[axis]);
    header.append(bytes_of(type_id(tensor.type))).append(bytes_of(offset));
    tensor.offset = offset;
    offset += round_up(tensor.bytes(), kAlignment);
  }
  if (std::ssize(header) > kMaxHeaderBytes)
    fail("GGUF", "the header would be beyond the limit of ", kMaxHeaderBytes >> 20, " MiB");
  header.resize(round_up(header.size(), kAlignment));
  for (Stored& tensor : tensors) tensor.offset += std::ssize(header);
  return header;
}

}  // namespace mxfour::io::gguf
