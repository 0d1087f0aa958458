// A model's config.json. Every accessor checks its value, and an error names the file and the key.
#pragma once

#include "convert/pieces.h"
#include "io/gguf.h"
#include "io/json.h"

namespace mxfour::convert {

constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxSide = int64_t{1} << 20;

struct Config {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
  std::string where;
  io::Json json;

  [[nodiscard]] const io::Json& operator[](const std::string& key) const {
    return io::member(json, key);
  }
  [[nodiscard]] int64_t count(const std::string& key, int64_t most = kMaxSide) const {
    return io::to_integer(where, key, (*this)[key], 1, most);
  }
  [[nodiscard]] int64_t layers() const { return count("num_hidden_layers", kMaxLayers); }
  [[nodiscard]] float positive(const std::string& key) const { return positive(key, (*this)[key]); }
  [[nodiscard]] float positive(const std::string& key, const io::Json& value) const;

  /// Under either of its spellings.
  [[nodiscard]] const io::Json& rope() const;
  [[nodiscard]] const io::Json& rope_type() const;

  /// For what GGUF has no key for, and llama.cpp takes for granted.
  void require(const std::string& key, const io::Json& value, const io::Json& assumed) const;
};

/// A single value, or null. A float becomes its shortest decimal, so 1e-5 comes back as written.
io::Json json_of(const io::gguf::Value* value);

/// A GGUF key, without its architecture, and the config's name for it.
using KeyName = std::pair<const char*, const char*>;

/// What every family calls the same.
constexpr KeyName kCommonCounts[] = {{"block_count", "num_hidden_layers"},
                                     {"context_length", "max_position_embeddings"},
                                     {"embedding_length", "hidden_size"},
                                     {"attention.head_count", "num_attention_heads"},
                                     {"attention.head_count_kv", "num_key_value_heads"}};

/// kCommonCounts, `more` counts, the norms' epsilon and RoPE.
io::gguf::Keys common_keys(const Config& config, std::span<const KeyName> more);

/// The way back. YaRN `truncates` so, unless a key says otherwise.
Config common_config(const std::string& where, const io::gguf::Keys& keys,
                     const std::string& architecture, std::span<const KeyName> more,
                     bool truncates);

}  // namespace mxfour::convert
