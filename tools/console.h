// What mxfour-ckpt shows on standard error while it works.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "convert/pieces.h"

namespace mxfour::tools {

/// A file's text must not be able to steer the terminal.
inline std::string printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  for (size_t at = 0; (at = text.find('\xC2', at)) < text.size() - 1 && at != std::string::npos;
       ++at) {
    if (static_cast<unsigned char>(text[at + 1]) < 0xA0) text.replace(at, 2, "?");  // a C1 control
  }
  return text;
}

/// Draws a progress bar if standard error is a terminal, and wipes it at the end.
class Console {
 public:
  Console() = default;
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { wipe(); }

  convert::Reporter reporter() {
    return {[](const std::string& text) { std::cerr << "warning: " << printable(text) << '\n'; },
            [this](double done) { draw(static_cast<int>(100 * done)); }};
  }

  void wipe() {
    if (shown_ >= 0) std::cerr << "\r\033[K";
    shown_ = -1;
  }

 private:
  void draw(int percent) {
    if (percent == shown_ || isatty(STDERR_FILENO) == 0) return;
    shown_ = percent;
    const int filled = std::min(percent, 100) * 2 / 5;
    std::cerr << "\r[" << std::string(filled, '#') << std::string(40 - filled, ' ') << "] "
              << percent << '%';
  }

  int shown_ = -1;
};

}  // namespace mxfour::tools
