#include "io/safetensors.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/fail.h"
#include "format/bits.h"
#include "io/json.h"
#include "io/text.h"

namespace mxfour::io {
namespace {

constexpr Type kTypes[] = {kF32,           kF16,  kBf16,         kU8,           {"F64", 1, 8}, kI64,
                           {"U64", 1, 8},  kI32,  {"U32", 1, 4}, {"I16", 1, 2}, {"U16", 1, 2}, kI8,
                           {"BOOL", 1, 1}, kE4m3, kE5m2,         kE8m0};

/// Also gives the size that the entry claims.
std::pair<Stored, int64_t> parse_entry(const std::shared_ptr<const InputFile>& file, int64_t data,
                                       const std::string& name, const Json& entry) {
  Stored tensor{name, {}, {}, file, 0};
  const std::string where = tensor.label().substr(0, file->name().size() + kMaxNameBytes);
  const std::string& type = to_text(where, "dtype", member(entry, "dtype"));
  const auto* known = std::find_if(std::begin(kTypes), std::end(kTypes),
                                   [&](const Type& t) { return t.name == type; });
  if (known == std::end(kTypes)) fail(where, "has the unknown dtype ", brief(type));
  tensor.type = *known;

  const Json& shape = member(entry, "shape");
  if (!shape.is_array() || shape.size() > kMaxRank)
    fail(where, "shape must be a list of at most ", kMaxRank, " sides");
  for (const Json& side : shape)
    tensor.shape.push_back(to_integer(where, "a side", side, 0, kMaxElements));

  const Json& range = member(entry, "data_offsets");
  if (!range.is_array() || range.size() != 2) fail(where, "data_offsets must be a pair");
  const int64_t begin = to_integer(where, "its first offset", range[0], 0, 8 * kMaxElements);
  const int64_t end = to_integer(where, "its last offset", range[1], begin, 8 * kMaxElements);
  tensor.offset = data + begin;
  return {std::move(tensor), end - begin};
}

int64_t header_bytes(const InputFile& file) {
  int64_t length = 0;
  file.read(0, sizeof length, &length);
  if (length < 2 || length > kMaxTextBytes) {
    fail(file.name(), "is not a safetensors file, or its header is beyond the limit of ",
         kMaxTextBytes >> 20, " MiB");
  }
  if (length > file.size() - 8) fail(file.name(), "is truncated within its header");
  return length;
}

/// Adds its tensors to the others.
void read_file(const Path& path, Tensors& all) {
  const auto file = std::make_shared<const InputFile>(path);
  const int64_t length = header_bytes(*file);
  std::vector<Stored> tensors;
  std::vector<int64_t> claimed;
  parse_json(file->name(), file->read(8, length),
             [&](std::span<const std::string> keys, const Json& entry) {
               if (keys.size() != 1 || keys[0] == "__metadata__") return false;
               if (std::ssize(tensors) + std::ssize(all) == kMaxTensors)
                 fail(file->name(), "goes past the limit of ", kMaxTensors, " tensors");
               std::tie(tensors.emplace_back(), claimed.emplace_back()) =
                   parse_entry(file, 8 + length, keys[0], entry);
               return true;
             });
  check_extents(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (claimed[i] != tensors[i].bytes()) {
      fail(tensors[i].label(), "takes ", tensors[i].bytes(), " bytes by its shape, and ",
           claimed[i], " by its offsets");
    }
  }
  add_all(all, std::move(tensors));
}

/// The index is read twice and never held, since it can be as large as all the headers.
Tensors read_shards(const Path& index) {
  const auto for_each_place = [&](const auto& visit) {
    const Json rest = read_json(index, [&](std::span<const std::string> keys, const Json& shard) {
      if (keys.size() != 2 || keys[0] != "weight_map") return false;
      visit(keys[1].substr(0, kMaxNameBytes), to_text(index.native(), brief(keys[1]), shard));
      return true;
    });
    if (!member(rest, "weight_map").is_object()) fail(index.native(), "has no weight_map");
  };
  std::set<std::string> shards;
  for_each_place([&](const std::string& name, const std::string& shard) {
    if (shard.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos || shard == "..")
      fail(index.native(), name, " is in ", brief(shard), ", outside the index's folder");
    shards.insert(shard);
    if (shards.size() > kMaxShards)
      fail(index.native(), "names more than the limit of ", kMaxShards, " files");
  });
  Tensors tensors;
  for (const std::string& shard : shards) read_file(folder_of(index) / shard, tensors);
  for_each_place([&](const std::string& name, const std::string& shard) {
    if (!tensors.contains(name)) fail(index.native(), name, " is missing from ", brief(shard));
  });
  return tensors;
}

std::set<Path> files_of(const Path& path) {
  if (!is_directory(path)) return {path};
  if (exists(path / "model.safetensors")) return {path / "model.safetensors"};
  std::set<Path> files;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("model") && name.ends_with(".safetensors")) files.insert(entry.path());
  }
  if (files.empty() && exists(path / "adapter_model.safetensors"))
    return {path / "adapter_model.safetensors"};
  if (files.empty())
    fail(path.native(), "has no model*.safetensors; pickled weights are never read");
  return files;
}

}  // namespace

Tensors read_safetensors(const Path& path) {
  const Path index = path / "model.safetensors.index.json";
  if (exists(index) && !exists(path / "model.safetensors")) return read_shards(index);
  Tensors tensors;
  for (const Path& file : files_of(path)) read_file(file, tensors);
  return tensors;
}

Json read_metadata(const Path& path) {
  const InputFile file(path);
  const auto is_tensor = [](auto keys, const Json&) {
    return keys.size() == 1 && keys[0] != "__metadata__";
  };
  return member(parse_json(file.name(), file.read(8, header_bytes(file)), is_tensor),
                "__metadata__");
}

std::string lay_out_safetensors(std::vector<Stored*> tensors) {
  // The format allows no gaps, so the widest types go first.
  std::stable_sort(tensors.begin(), tensors.end(),
                   [](auto* a, auto* b) { return a->type.bytes > b->type.bytes; });
  Json entries{{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (Stored* tensor : tensors) {
    tensor->offset = end;
    end += tensor->bytes();
    entries[tensor->name] = {{"dtype", tensor->type.name},
                             {"shape", tensor->shape},
                             {"data_offsets", {tensor->offset, end}}};
  }
  std::string text = entries.dump();
  text.resize(round_up(text.size(), 8), ' ');
  const uint64_t length = text.size();
  for (Stored* tensor : tensors) tensor->offset += sizeof length + length;
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace mxfour::io
