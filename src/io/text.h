#pragma once

#include "io/file.h"

namespace mxfour::io {

constexpr int64_t kMaxTextBytes = int64_t{64} << 20;

/// As UTF-8 with plain newlines, from UTF-8 or from UTF-16 with a byte-order mark.
std::string read_text(const Path& path);

bool is_utf8(std::string_view text);

}  // namespace mxfour::io
