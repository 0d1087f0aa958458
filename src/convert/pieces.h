// The one streaming loop: a few threads, each holding one piece of one tensor at a time.
#pragma once

#include <span>

#include "convert/view.h"

namespace mxfour::convert {

/// Where the library talks to the user. Neither is called by two threads at once.
struct Reporter {
  std::function<void(const std::string&)> warn = [](const std::string&) {};
  std::function<void(double done)> progress = [](double) {};
};

/// Cuts the views into windows of whole rows, by their shapes alone, and calls visit(index of the
/// view, window) for each. The first failure stops the rest and is thrown here.
void for_each_piece(std::span<const View> views, const Reporter& reporter,
                    const std::function<void(size_t, Window)>& visit);

}  // namespace mxfour::convert
