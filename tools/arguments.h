// A command's flags and paths.
#pragma once

#include <getopt.h>

#include <charconv>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "mxfour/error.h"

namespace mxfour::tools {

struct UsageError : Error {
  using Error::Error;
};

struct Arguments {
  std::vector<std::string> paths;
  std::map<std::string, std::string> flags;

  [[nodiscard]] bool has(const std::string& flag) const { return flags.contains(flag); }
  [[nodiscard]] std::string get(const std::string& flag, const std::string& usual = "") const {
    return has(flag) ? flags.at(flag) : usual;
  }

  /// What the flag's value stands for. The first choice is the default.
  template <class T>
  [[nodiscard]] T choose(const std::string& flag,
                         std::initializer_list<std::pair<std::string, T>> choices) const {
    std::string names;
    for (const auto& [name, choice] : choices) {
      if (!has(flag) || name == get(flag)) return choice;
      names += (names.empty() ? "" : ", ") + name;
    }
    throw UsageError("--" + flag + " must be one of " + names + "; got " + get(flag));
  }

  /// 0 if the flag is absent.
  [[nodiscard]] int64_t size(const std::string& flag, bool with_units) const {
    const std::string text = get(flag, "0");
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const std::map<std::string, int64_t> units{
        {"", 1}, {"K", 1'000}, {"M", 1'000'000}, {"G", 1'000'000'000}};
    const auto unit = units.find(end);
    if (error != std::errc() || unit == units.end() || (!with_units && unit->second > 1) ||
        value < 0 || value > INT64_MAX / unit->second) {
      throw UsageError("--" + flag + " must be a whole number" +
                       (with_units ? ", with K, M or G if wanted" : "") + "; got " + text);
    }
    return value * unit->second;
  }
};

inline void check_count(const std::string& command, size_t given, size_t paths, bool may_lack_one) {
  if (given == paths || (may_lack_one && given + 1 == paths)) return;
  throw UsageError(command + (paths == 1 ? " takes one path" : " takes two paths"));
}

/// `words` begins with the command. A flag's name that ends in '=' takes a value.
///
/// An abbreviation is refused, since a new flag would break it, and so is a flag in a value's
/// place.
inline Arguments parse(std::span<char*> words, size_t paths, const std::set<std::string>& names,
                       bool may_lack_one = false) {
  std::deque<std::string> bare;
  std::vector<option> options;
  options.reserve(names.size() + 1);
  for (const std::string& name : names) {
    options.push_back({bare.emplace_back(name, 0, name.find('=')).c_str(),
                       name.ends_with('=') ? required_argument : no_argument, nullptr, 0});
  }
  options.emplace_back();

  constexpr int kPath = 1;
  Arguments arguments;
  for (int at = optind, found = 0;
       (found = getopt_long(std::ssize(words), words.data(), "-:", options.data(), nullptr)) != -1;
       at = optind) {
    const std::string word = words[at];
    const std::string flag = word.substr(0, word.find('='));
    if (found == kPath) {
      arguments.paths.push_back(word);
      continue;
    }
    const std::string name = flag.starts_with("--") ? flag.substr(2) : "";
    const bool takes_value = names.contains(name + '=');
    if (!takes_value && !names.contains(name)) throw UsageError(flag + " is not an option here");
    if (found == '?') throw UsageError(flag + " takes no value");
    const std::string value = optarg == nullptr ? "" : optarg;
    if (takes_value && (value.empty() || (flag == word && value.starts_with("--"))))
      throw UsageError(flag + " needs a value");
    if (!arguments.flags.emplace(name, value).second) throw UsageError(flag + " is given twice");
  }
  arguments.paths.insert(arguments.paths.end(), words.begin() + optind, words.end());
  check_count(words[0], arguments.paths.size(), paths, may_lack_one);
  return arguments;
}

}  // namespace mxfour::tools
