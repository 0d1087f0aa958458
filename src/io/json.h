// JSON objects from files that cannot be trusted.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <span>

#include "io/file.h"

namespace mxfour::io {

using Json = nlohmann::json;

constexpr size_t kMaxJsonDepth = 64;
constexpr int64_t kMaxJsonValues = 500'000;      // that are kept
constexpr size_t kMaxJsonRun = size_t{1} << 20;  // bytes from one quotation mark to the next

/// Sees each whole value with the keys that lead to it, an array's items having an empty one.
/// Returns true to take it, which leaves it out of the result.
using JsonTaker = std::function<bool(std::span<const std::string> keys, const Json& value)>;

/// Refuses a repeated key, and anything but an object. `where` is for errors.
Json parse_json(std::string_view where, std::string_view text, const JsonTaker& take = {});

Json read_json(const Path& path, const JsonTaker& take = {});

/// A member, or null if it is absent or `object` is something else.
const Json& member(const Json& object, std::string_view key);

/// As a file holds it.
std::string pretty(const Json& value);

/// A value as an error shows it.
std::string brief(const Json& value);

/// Throws unless it is an integer in [low, high].
int64_t to_integer(std::string_view where, std::string_view what, const Json& value, int64_t low,
                   int64_t high);

const std::string& to_text(std::string_view where, std::string_view what, const Json& value);

}  // namespace mxfour::io
