// An adapter's factors with their axes in any order.
#pragma once

#include <array>

#include "convert/view.h"

namespace mxfour::convert {

/// Each piece of such a view draws on the whole of its source, so the last few sources are kept.
class Factors {
 public:
  Factors();

  /// F32, in which (matrix, row, column) is `scale` times the source's value at `first` plus those
  /// three times their `steps`. Reading refuses a source that is not finite.
  [[nodiscard]] View view(const View& source, const io::Shape& shape, std::array<int64_t, 3> steps,
                          int64_t first = 0, float scale = 1) const;

 private:
  class Cache;
  std::shared_ptr<Cache> cache_;
};

/// F32.
View zeros(const std::string& label, const io::Shape& shape);

/// An F32 matrix, with zeros below it and to its right.
View padded(const View& view, const io::Shape& shape);

}  // namespace mxfour::convert
