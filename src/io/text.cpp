#include "io/text.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <utility>

#include "core/fail.h"

namespace mxfour::io {
namespace {

/// Hands `take` the result piece by piece. False if the text is not in the encoding `from`.
template <class Unit>
bool recode(std::string_view text, const char* from, const char* to, const auto& take) {
  const std::unique_ptr<void, int (*)(iconv_t)> codec(iconv_open(to, from), iconv_close);
  char* in = const_cast<char*>(text.data());
  for (size_t left = text.size(); left > 0;) {
    std::array<Unit, 1024> piece;
    auto* out = reinterpret_cast<char*>(piece.data());
    size_t room = sizeof piece;
    if (iconv(codec.get(), &in, &left, &out, &room) != 0 && errno != E2BIG) return false;
    take(std::basic_string_view(piece.data(), piece.size() - room / sizeof(Unit)));
  }
  return true;
}

}  // namespace

bool is_utf8(std::string_view text) {
  char32_t most = 0;
  const auto note = [&](std::u32string_view piece) {
    most = std::max(most, std::ranges::max(piece));
  };
  return recode<char32_t>(text, "UTF-8", "WCHAR_T", note) && most <= 0x10FFFF;
}

std::string read_text(const Path& path) {
  const InputFile file(path);
  if (file.size() > kMaxTextBytes)
    fail(file.name(), "is larger than the limit of ", kMaxTextBytes >> 20, " MiB");
  std::string text = file.read(0, file.size());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    const auto append = [&](std::string_view piece) { text += piece; };
    if (!recode<char>(std::exchange(text, {}), "UTF-16", "UTF-8", append))
      fail(file.name(), "begins as UTF-16 text, and does not go on so");
  }
  if (!is_utf8(text) || text.find('\0') != std::string::npos)
    fail(file.name(), "is not UTF-8 text");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  const auto is_crlf = [](char first, char second) { return first == '\r' && second == '\n'; };
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_crlf(text[at], text[at + 1])) text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
  return text;
}

}  // namespace mxfour::io
