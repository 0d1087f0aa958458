// Plans travel to the device as 32-bit words.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace mxfour {

template <class T>
void append_words(std::vector<int32_t>& words, std::span<T> items) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) % 4 == 0);
  if (items.empty()) return;
  const size_t at = words.size();
  words.resize(at + items.size_bytes() / 4);
  std::memcpy(&words[at], items.data(), items.size_bytes());
}

}  // namespace mxfour
