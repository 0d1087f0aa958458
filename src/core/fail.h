#pragma once

#include <sstream>
#include <string_view>

#include "mxfour/error.h"

namespace mxfour {

/// Throws "<where>: <parts...>".
template <class... Parts>
[[noreturn]] void fail(std::string_view where, const Parts&... parts) {
  std::ostringstream message;
  message << where << ": ";
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace mxfour
