#include "io/pattern.h"

#include <regex.h>

#include <algorithm>
#include <optional>

#include "core/fail.h"

namespace mxfour::io {
namespace {

constexpr size_t kLongest = 256;
constexpr int kMaxRepeats = 8;  // each `+` may double the compiled size

std::optional<std::string> to_posix(const std::string& pattern) {
  if (pattern.size() > kLongest || std::count(pattern.begin(), pattern.end(), '+') > kMaxRepeats ||
      pattern.find_first_of(std::string_view("{\0", 2)) != std::string::npos ||
      pattern.find("(?") != std::string::npos) {
    return std::nullopt;
  }
  std::string posix;
  bool in_set = false;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '\\') {
      in_set = pattern[at] == '[' || (in_set && pattern[at] != ']');
      posix += pattern[at];
    } else if (const char next = pattern[++at]; next == 'd') {
      posix += in_set ? "0-9" : "[0-9]";
    } else if (next == '.' || next == '_' || next == '-') {
      posix += in_set ? std::string{next} : std::string{'[', next, ']'};
    } else {
      return std::nullopt;
    }
  }
  return posix;
}

/// Most patterns are names, and an adapter may have one for every layer.
bool ends_in_name(std::string_view name, std::string_view pattern) {
  if (pattern.size() > name.size()) return false;
  const size_t first = name.size() - pattern.size();
  return (first == 0 || name[first - 1] == '.') &&
         std::equal(pattern.begin(), pattern.end(), name.begin() + first,
                    [](char wanted, char found) { return wanted == '.' || wanted == found; });
}

}  // namespace

bool ends_in_pattern(std::string_view where, const std::string& name, const std::string& pattern) {
  if (pattern.find_first_of("\\^$*+?()[]{}|") == std::string::npos)
    return ends_in_name(name, pattern);
  const std::optional<std::string> posix = to_posix(pattern);
  regex_t compiled;
  if (!posix ||
      regcomp(&compiled, ("^(.*\\.)?(" + *posix + ")$").c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
    fail(where, "the pattern ", pattern.substr(0, kLongest), " is not a simple regular expression");
  }
  const bool matches = regexec(&compiled, name.c_str(), 0, nullptr, 0) == 0;
  regfree(&compiled);
  return matches;
}

}  // namespace mxfour::io
