#include "io/safetensors.h"

#include <set>

#include "core/fail.h"
#include "io/json.h"
#include "io/text.h"

namespace mxfour::io {
namespace {

constexpr Type kTypes[] = {kF32,
                           kF16,
                           kBf16,
                           kU8,
                           {"F64", 1, 8},
                           {"I64", 1, 8},
                           {"U64", 1, 8},
                           {"I32", 1, 4},
                           {"U32", 1, 4},
                           {"I16", 1, 2},
                           {"U16", 1, 2},
                           {"I8", 1, 1},
                           {"BOOL", 1, 1},
                           {"F8_E4M3", 1, 1},
                           {"F8_E5M2", 1, 1},
                           {"F8_E8M0", 1, 1}};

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

std::vector<Stored> read_file(const Path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  int64_t length = 0;
  file->read(0, sizeof length, &length);
  if (length < 2 || length > kMaxTextBytes) {
    fail(file->name(), "is not a safetensors file, or its header is beyond the limit of ",
         kMaxTextBytes >> 20, " MiB");
  }
  if (length > file->size() - 8) fail(file->name(), "is truncated within its header");

  std::vector<Stored> tensors;
  std::vector<int64_t> claimed;
  parse_json(file->name(), file->read(8, length),
             [&](std::span<const std::string> keys, const Json& entry) {
               if (keys.size() != 1 || keys[0] == "__metadata__") return false;
               if (std::ssize(tensors) == kMaxTensors)
                 fail(file->name(), "has more than the limit of ", kMaxTensors, " tensors");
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
  return tensors;
}

Tensors read_shards(const Path& index) {
  const Json content = read_json(index);
  const Json& places = member(content, "weight_map");
  if (!places.is_object()) fail(index.native(), "has no weight_map");
  std::set<std::string> shards;
  for (const auto& place : places.items()) {
    const std::string& shard = to_text(index.native(), place.key(), place.value());
    if (shard.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos || shard == "..") {
      fail(index.native(), place.key(), " is in ", brief(shard), ", outside the index's folder");
    }
    shards.insert(shard);
  }
  Tensors tensors;
  for (const std::string& shard : shards) add_all(tensors, read_file(folder_of(index) / shard));
  for (const auto& place : places.items()) {
    if (!tensors.contains(place.key()))
      fail(index.native(), place.key(), " is missing from ", brief(place.value()));
  }
  return tensors;
}

}  // namespace

Tensors read_safetensors(const Path& path) {
  const Path single = is_directory(path) ? path / "model.safetensors" : path;
  if (is_directory(path) && !exists(single)) {
    const Path index = path / "model.safetensors.index.json";
    if (exists(index)) return read_shards(index);
    fail(path.native(),
         "has neither model.safetensors nor its index; pickled weights are never read");
  }
  Tensors tensors;
  add_all(tensors, read_file(single));
  return tensors;
}

}  // namespace mxfour::io
