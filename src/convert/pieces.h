// The one streaming loop: a few threads, each holding one piece of one tensor at a time.
#pragma once

#include <functional>
#include <span>

#include "convert/view.h"

namespace mxfour::convert {

/// Where the library talks to the user. Neither is called by two threads at once.
struct Reporter {
  std::function<void(const std::string&)> warn = [](const std::string&) {};
  std::function<void(double done)> progress = [](double) {};
};

/// One thread's buffers, for up to two tensors.
using Scratches = Scratch[2];

/// Calls visit(index of the view, piece, buffers) for every piece. The first failure stops the rest
/// and is thrown here.
void for_each_piece(std::span<const View> views, const Reporter& reporter,
                    const std::function<void(size_t, Piece, Scratches&)>& visit);

}  // namespace mxfour::convert
