// Reading safetensors. This header needs the CMake target mxfour::checkpoint.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace mxfour {

/// Opening checks every header, and reads no values. Threads may share one.
class Checkpoint {
 public:
  struct Entry {
    std::string type;  ///< As safetensors spells it, such as "BF16"
    std::vector<int64_t> shape;
    int64_t bytes = 0;
    std::filesystem::path file;
  };

  /// One file, or a model's folder with or without shards.
  explicit Checkpoint(const std::filesystem::path& path);

  /// In ascending order.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] Entry entry(const std::string& name) const;

  /// Fills `to` with a tensor's bytes from `offset` on.
  void read(const std::string& name, int64_t offset, std::span<std::byte> to) const;

 private:
  struct Files;
  std::shared_ptr<const Files> files_;
};

}  // namespace mxfour
