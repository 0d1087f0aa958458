#pragma once

#include <string>

namespace mxfour::io {

/// Whether a user's regular expression matches all of `name`, or all that follows one of its dots.
/// Refuses what POSIX and Python read differently, and what could take long: counted repeats,
/// `(?`, more than 256 bytes, and escapes other than `\d`, `\.`, `\_` and `\-`.
bool ends_in_pattern(std::string_view where, const std::string& name, const std::string& pattern);

}  // namespace mxfour::io
