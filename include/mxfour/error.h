#pragma once

#include <stdexcept>

namespace mxfour {

/// The only exception that the library throws. Its message names the op and the offending values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace mxfour
