#include "io/text.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"

namespace mxfour::io {
namespace {

/// An unpaired surrogate comes out as bytes that is_utf8() refuses.
std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> uint32_t {
    const auto byte = [&](size_t i) {
      return i < bytes.size() ? static_cast<uint8_t>(bytes[i]) : 0xD8;
    };
    return big_endian ? byte(at) << 8 | byte(at + 1) : byte(at + 1) << 8 | byte(at);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10 == 0x36 && unit(at + 2) >> 10 == 0x37) {
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at += 2) & 0x3FF));
    }
    int tail = 0;
    for (const uint32_t limit : {0x80, 0x800, 0x10000}) tail += code >= limit ? 1 : 0;
    text += static_cast<char>((tail == 0 ? 0 : 0xFF80 >> tail) | code >> 6 * tail);
    while (tail-- > 0) text += static_cast<char>(0x80 | (code >> 6 * tail & 0x3F));
  }
  return text;
}

}  // namespace

bool is_utf8(std::string_view text) {
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < text.size();) {
    const auto lead = static_cast<uint8_t>(text[at++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4 || at + length - 1 > text.size()) return false;
    uint32_t code = lead & 0x7F >> length;
    for (int i = 1; i < length; ++i, ++at) {
      if ((text[at] & 0xC0) != 0x80) return false;
      code = code << 6 | (text[at] & 0x3F);
    }
    if (code < kSmallest[length] || code > 0x10FFFF || code >> 11 == 0x1B) return false;
  }
  return true;
}

std::string read_text(const Path& path) {
  const InputFile file(path);
  if (file.size() > kMaxTextBytes)
    fail(file.name(), "is larger than the limit of ", kMaxTextBytes >> 20, " MiB");
  std::string text = file.read(0, file.size());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text = from_utf16(text, text[0] == '\xFE');
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (!is_utf8(text) || text.find('\0') != std::string::npos)
    fail(file.name(), "is not UTF-8 text");
  const auto is_crlf = [](char first, char second) { return first == '\r' && second == '\n'; };
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_crlf(text[at], text[at + 1])) text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
  return text;
}

}  // namespace mxfour::io
