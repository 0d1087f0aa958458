#include "mxfour/checkpoint.h"

#include "core/fail.h"
#include "io/safetensors.h"

namespace mxfour {

struct Checkpoint::Files {
  std::string path;
  io::Tensors tensors;

  [[nodiscard]] const io::Stored& at(const std::string& name) const {
    const auto found = tensors.find(name);
    if (found == tensors.end()) fail(path, "there is no tensor ", name);
    return found->second;
  }
};

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : files_(std::make_shared<Files>(Files{path.string(), io::read_safetensors(path)})) {}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> all;
  all.reserve(files_->tensors.size());
  for (const auto& [name, stored] : files_->tensors) all.push_back(name);
  return all;
}

Checkpoint::Entry Checkpoint::entry(const std::string& name) const {
  const io::Stored& stored = files_->at(name);
  return {std::string(stored.type.name), stored.shape, stored.bytes(), stored.file->name()};
}

void Checkpoint::read(const std::string& name, int64_t offset, std::span<std::byte> to) const {
  const io::Stored& stored = files_->at(name);
  if (offset < 0 || offset > stored.bytes() - std::ssize(to))
    fail(stored.label(), to.size(), " bytes from ", offset, " go past its ", stored.bytes());
  stored.file->read(stored.offset + offset, std::ssize(to), to.data());
}

}  // namespace mxfour
