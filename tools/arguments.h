// A command's flags and paths.
#pragma once

#include <getopt.h>

#include <charconv>
#include <map>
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

/// `words` begins with the command. A flag's name that ends in '=' takes a value.
inline Arguments parse(std::span<char*> words, size_t paths, std::vector<std::string> names) {
  std::vector<option> options;
  for (std::string& name : names) {
    const bool has_value = name.ends_with('=');
    if (has_value) name.pop_back();
    options.push_back({name.c_str(), has_value ? required_argument : no_argument, nullptr, 0});
  }
  options.emplace_back();
  Arguments arguments;
  for (int index = 0, found = 0; (found = getopt_long(static_cast<int>(words.size()), words.data(),
                                                      ":", options.data(), &index)) != -1;) {
    if (found != 0)
      throw UsageError(std::string(words[optind - 1]) +
                       (found == ':' ? " needs a value" : " is not an option here"));
    arguments.flags[names[index]] = optarg == nullptr ? "" : optarg;
  }
  arguments.paths.assign(words.begin() + optind, words.end());
  if (arguments.paths.size() != paths)
    throw UsageError(std::string(words[0]) + (paths == 1 ? " takes one path" : " takes two paths"));
  return arguments;
}

}  // namespace mxfour::tools
