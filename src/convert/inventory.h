// A checkpoint's tensors, with a record of which have found a place.
#pragma once

#include <set>
#include <utility>

#include "convert/view.h"

namespace mxfour::convert {

/// With the number in place of the last '#'.
std::string numbered(std::string pattern, int64_t number);

class Inventory {
 public:
  /// `fp8_block` is the size of the blocks that share a scale in FP8 weights.
  Inventory(std::string where, io::Tensors tensors, BlockSize fp8_block = {128, 128})
      : where_(std::move(where)), tensors_(std::move(tensors)), fp8_block_(fp8_block) {}

  [[nodiscard]] const io::Tensors& all() const { return tensors_; }
  [[nodiscard]] bool has(const std::string& name) const { return tensors_.contains(name); }

  /// As it is stored.
  const io::Stored& take(const std::string& name);
  const io::Stored& take(const std::string& name, const io::Shape& shape);

  /// Floating-point values. They may be FP8 or MXFP4 codes, with scales beside them under any of
  /// the usual names: the tensors decide, not the config.
  View values(const std::string& name, const io::Shape& shape);

  /// The same along a new first axis, from tensors that have their index in place of a '#'.
  View stack(const std::string& names, const io::Shape& shape);

  /// Whether values() has met FP8 since this was last asked.
  bool met_fp8() { return std::exchange(met_fp8_, false); }

  /// All tensors whose names begin so, as they are stored.
  std::vector<io::Stored> take_all(const std::string& prefix);

  /// Throws if a tensor was never taken.
  void check_used(std::string_view complaint) const;

 private:
  View find_values(const std::string& name, const io::Shape& shape);
  const io::Stored& take_scales(const std::string& name);

  std::string where_;
  io::Tensors tensors_;
  BlockSize fp8_block_;
  std::set<const io::Stored*> used_;
  bool met_fp8_ = false;
};

}  // namespace mxfour::convert
