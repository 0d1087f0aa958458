#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "format/bits.h"

namespace mxfour {

/// Cuts arrays out of the caller's buffer. Given none, it only measures, so one function both
/// sizes a workspace and lays it out.
class Arena {
 public:
  explicit Arena(void* buffer = nullptr) : buffer_(static_cast<std::byte*>(buffer)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = buffer_ == nullptr ? nullptr : reinterpret_cast<T*>(buffer_ + used_);
    used_ += round_up(count * sizeof(T), kAlignment);
    return array;
  }

  /// Empty while it only measures.
  std::span<std::byte> take_bytes(int64_t count) {
    auto* bytes = take<std::byte>(count);
    return {bytes, bytes == nullptr ? 0 : static_cast<size_t>(count)};
  }

  [[nodiscard]] int64_t used() const { return static_cast<int64_t>(used_); }

 private:
  static constexpr int kAlignment = 128;

  std::byte* buffer_;
  size_t used_ = 0;
};

}  // namespace mxfour
