// A folder's tokenizer and chat template as GGUF keys.
#include "convert/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "convert/config.h"
#include "core/fail.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;
using io::gguf::Keys;
using io::gguf::Kind;
using io::gguf::Value;

using Use = TokenUse;

constexpr auto kTokensKey = "tokenizer.ggml.tokens";
constexpr auto kSplitterKey = "tokenizer.ggml.pre";
constexpr int64_t kMaxMerges = 4'000'000;

constexpr auto kGpt4oPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// DeepSeek's has its line breaks as they are, not escaped.
constexpr auto kDeepSeekPattern =
    R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|)"
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|"
    "\\s*[\r\n]+|\\s+(?!\\S)|\\s+";

/// Llama 3's and Qwen's differ in how many digits stay together.
std::string llama_pattern(const std::string& digits) {
  return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + digits +
         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

/// Takes the two large lists as they stream by.
class Vocabulary {
 public:
  Vocabulary(std::string where, int64_t size)
      : where_(std::move(where)), tokens_(size), uses_(size, Use::kUnused) {}

  bool take(std::span<const std::string> keys, const Json& value) {
    if (keys.size() != 3 || keys[0] != "model") return false;
    if (keys[1] == "vocab") place(value, keys[2], Use::kNormal);
    if (keys[1] == "merges") merges_.append(Value::text(merge_of(value)));
    if (merges_.size() > kMaxMerges)
      fail(where_, "has more than the limit of ", kMaxMerges, " merges");
    return keys[1] == "vocab" || keys[1] == "merges";
  }

  void add(const Json& added) {
    const std::string& text =
        io::to_text(where_, "an added token's content", member(added, "content"));
    const auto is_within = [&](const std::string& bar) {
      return text.starts_with("<" + bar) && text.ends_with(bar + ">");
    };
    const bool is_control = member(added, "special") == true || is_within("|") ||
                            is_within("\uFF5C");  // DeepSeek's bar
    place(member(added, "id"), text, is_control ? Use::kControl : Use::kUserDefined);
  }

  [[nodiscard]] std::optional<int64_t> find(const std::string& text) const {
    for (int64_t id = std::ssize(tokens_) - 1; id >= 0; --id) {
      if (uses_[id] != Use::kUnused && tokens_[id] == text) return id;
    }
    return std::nullopt;
  }

  /// SentencePiece's kind has no merges, but joins first what has the highest score.
  void write_as_pieces(const Json& unknown, Keys& keys) {
    std::unordered_map<std::string, int> ranks;
    int rank = 0;
    merges_.for_each_item([&](const Value& merge) {
      std::string joined(merge.string());
      std::erase(joined, ' ');
      ranks.emplace(std::move(joined), ++rank);
    });
    Value scores = Value::array(Kind::kF32);
    for (size_t id = 0; id < tokens_.size(); ++id) {
      const std::string& text = tokens_[id];
      const auto found = ranks.find(text);
      scores.append(
          Value::f32(static_cast<float>(found == ranks.end() ? -rank - 1 : -found->second)));
      if (text.size() == 6 && text.starts_with("<0x") && text.ends_with('>'))
        uses_[id] = Use::kByte;
      if (unknown == text) uses_[id] = Use::kUnknown;
    }
    write_tokens(keys);
    keys.emplace_back("tokenizer.ggml.scores", std::move(scores));
  }

  void write(Keys& keys) {
    write_tokens(keys);
    keys.emplace_back("tokenizer.ggml.merges", std::move(merges_));  // needed even if empty
  }

 private:
  void write_tokens(Keys& keys) const {
    Value tokens = Value::array(Kind::kString);
    Value uses = Value::array(Kind::kI32);
    for (size_t id = 0; id < tokens_.size(); ++id) {
      tokens.append(
          Value::text(uses_[id] == Use::kUnused ? "[PAD" + std::to_string(id) + "]" : tokens_[id]));
      uses.append(Value::i32(static_cast<int>(uses_[id])));
    }
    keys.emplace_back(kTokensKey, std::move(tokens));
    keys.emplace_back("tokenizer.ggml.token_type", std::move(uses));
  }

  void place(const Json& number, const std::string& text, Use use) {
    const int64_t id = io::to_integer(where_, "a token's id, within the config's vocab_size,",
                                      number, 0, std::ssize(tokens_) - 1);
    if (uses_[id] != Use::kUnused && tokens_[id] != text)
      fail(where_, "two tokens have the id ", id);
    tokens_[id] = text;
    uses_[id] = use;
  }

  [[nodiscard]] std::string merge_of(const Json& merge) const {
    if (merge.is_string()) return merge;
    if (!merge.is_array() || merge.size() != 2)
      fail(where_, "a merge must be text or a pair, got ", io::brief(merge));
    std::string joined;
    for (const Json& part : merge) {
      for (const char c : io::to_text(where_, "a merge's part", part))
        joined += c == ' ' ? "\u0120" : std::string(1, c);
      joined += ' ';
    }
    joined.pop_back();
    return joined;
  }

  std::string where_;
  std::vector<std::string> tokens_;
  std::vector<Use> uses_;
  Value merges_ = Value::array(Kind::kString);
};

bool is_byte_level(const Json& step, bool splits) {
  return member(step, "type") == "ByteLevel" && member(step, "add_prefix_space") == false &&
         (member(step, "use_regex") != false) == splits;
}

bool splits_as(const Json& whole, const Splitter& splitter) {
  const Json& steps = member(whole, "pretokenizers");
  if (splitter.splits_digits) {
    return steps.is_array() && steps.size() == 2 && member(steps[0], "individual_digits") == true &&
           is_byte_level(steps[1], true);
  }
  if (splitter.patterns.empty()) return is_byte_level(whole, true);
  const auto is_split = [](const std::string& pattern, const Json& step) {
    return member(member(step, "pattern"), "Regex") == pattern;
  };
  return steps.is_array() && steps.size() == splitter.patterns.size() + 1 &&
         std::equal(splitter.patterns.begin(), splitter.patterns.end(), steps.begin(), is_split) &&
         is_byte_level(steps.back(), false);
}

std::string_view splitter_name(const std::string& where, const Json& tokenizer) {
  const Json& normalizer = member(tokenizer, "normalizer");
  const bool is_plain = normalizer.is_null() || member(normalizer, "normalizers") == Json::array();
  for (const Splitter& splitter : splitters()) {
    if (member(member(tokenizer, "model"), "type") == "BPE" &&
        (is_plain || (splitter.composes && member(normalizer, "type") == "NFC")) &&
        splits_as(member(tokenizer, "pre_tokenizer"), splitter))
      return splitter.name;
  }
  fail(where,
       "is not a BPE that splits text as o200k, DeepSeek, GPT-2, Llama, Qwen or SmolLM does, so "
       "llama.cpp would tokenise differently");
}

/// For a tokenizer of SentencePiece's kind, whether it puts a space before the text.
std::optional<bool> prefixes_pieces(const Json& tokenizer) {
  const Json& splitter = member(tokenizer, "pre_tokenizer");
  const Json& normalizer = member(tokenizer, "normalizer");
  const Json& model = member(tokenizer, "model");
  if (member(model, "type") != "BPE" || member(model, "byte_fallback") != true) return std::nullopt;
  if (member(splitter, "type") == "Metaspace" && member(splitter, "split") == false &&
      normalizer.is_null())
    return member(splitter, "prepend_scheme") != "never";
  const Json& steps = member(normalizer, "normalizers");
  if (splitter.is_null() && steps.is_array() && steps.size() == 2 &&
      member(steps[0], "prepend") == "\u2581" && member(steps[1], "content") == "\u2581")
    return true;
  return std::nullopt;
}

/// The texts of the tokens that are put before and after a text.
std::array<std::vector<Json>, 2> tokens_around(const Json& processor) {
  const Json& steps = member(processor, "processors");
  const auto step = std::find_if(steps.begin(), steps.end(), [](const Json& own) {
    return member(own, "type") != "ByteLevel";
  });
  std::array<std::vector<Json>, 2> around;
  size_t side = 0;
  for (const Json& piece : member(step == steps.end() ? processor : *step, "single")) {
    const Json& token = member(member(piece, "SpecialToken"), "id");
    if (token.is_null()) side = 1;
    if (!token.is_null()) around.at(side).push_back(token);
  }
  return around;
}

/// Unless the settings have said so, whether the first and the last token are added.
void add_surroundings(const std::string& where, const Json& processor, const Vocabulary& vocabulary,
                      const Reporter& reporter, Keys& keys) {
  const auto around = tokens_around(processor);
  for (const auto& [name, added] : {std::pair("bos", around[0]), std::pair("eos", around[1])}) {
    const std::string key = "tokenizer.ggml.add_" + std::string(name) + "_token";
    if (io::gguf::find(keys, key) != nullptr) continue;
    const Value* id = io::gguf::find(keys, "tokenizer.ggml." + std::string(name) + "_token_id");
    if (added.size() == 1 && id != nullptr && added[0].is_string() &&
        vocabulary.find(added[0]) == id->integer()) {
      keys.emplace_back(key, Value::boolean(true));
    } else if (!added.empty()) {
      reporter.warn(where + ": the tokens that its post_processor adds are not carried over");
    } else if (const std::string pre = io::gguf::find(keys, kSplitterKey)->describe();
               name == std::string_view("bos") && (pre == "default" || pre == "llama-bpe")) {
      keys.emplace_back(key, Value::boolean(false));  // or llama.cpp would add it
    }
  }
}

void add_special_ids(const TokenizerFolder& folder, const Vocabulary& vocabulary,
                     const Config& config, Keys& keys) {
  const Json settings = folder.settings();
  const std::string where = folder / "tokenizer_config.json";
  for (const auto& [own, theirs] : kSpecialTokens) {
    const std::string key = std::string(own) + "_token";
    const Json& entry = member(settings, key);
    std::optional<int64_t> id;
    if (!entry.is_null()) {
      id = vocabulary.find(token_text(where, key, entry));
      if (!id) fail(where, key, " is ", io::brief(entry), ", which is not in the vocabulary");
    } else if (const Json& number = config[key + "_id"]; !number.is_null() && !number.is_array()) {
      id = io::to_integer(config.where, key + "_id", number, 0, config.count("vocab_size") - 1);
    }
    if (id)
      keys.emplace_back(std::string("tokenizer.ggml.") + theirs + "_token_id", Value::u32(*id));
    if (const Json& add = member(settings, "add_" + key); !add.is_null()) {
      if (!add.is_boolean())
        fail(where, "add_", key, " must be true or false, got ", io::brief(add));
      keys.emplace_back("tokenizer.ggml.add_" + key, Value::boolean(add));
    }
  }
}

/// The tokenizer.ggml.* keys.
Keys read_tokenizer(const TokenizerFolder& folder, const Config& config, const Reporter& reporter) {
  const std::string where = folder / "tokenizer.json";
  Vocabulary tokens(where, config.count("vocab_size"));
  const Json tokenizer =
      io::read_json(where, [&](auto keys, const Json& value) { return tokens.take(keys, value); });
  for (const Json& added : member(tokenizer, "added_tokens")) tokens.add(added);

  const std::optional<bool> prefixes = prefixes_pieces(tokenizer);
  Keys keys{{"tokenizer.ggml.model", Value::text(prefixes ? "llama" : "gpt2")},
            {kSplitterKey, Value::text(prefixes ? "default" : splitter_name(where, tokenizer))}};
  if (prefixes) {
    tokens.write_as_pieces(member(member(tokenizer, "model"), "unk_token"), keys);
  } else {
    tokens.write(keys);
  }
  if (prefixes || member(folder.settings(), "add_prefix_space") == false)
    keys.emplace_back("tokenizer.ggml.add_space_prefix", Value::boolean(prefixes.value_or(false)));
  add_special_ids(folder, tokens, config, keys);
  add_surroundings(where, member(tokenizer, "post_processor"), tokens, reporter, keys);
  return keys;
}

}  // namespace

const std::vector<Splitter>& splitters() {
  static const std::vector<Splitter> kAll{
      {"gpt-2", {}, false},
      {"gpt-4o", {kGpt4oPattern}, true},
      {"deepseek-v3",
       {"\\p{N}{1,3}", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+", kDeepSeekPattern},
       false},
      {"llama-bpe", {llama_pattern("\\p{N}{1,3}")}, true},
      {"qwen2", {llama_pattern("\\p{N}")}, false, false, true},
      {"smollm", {}, false, true}};
  return kAll;
}

void update_tokenizer(const TokenizerFolder& folder, const Config& config, const Reporter& reporter,
                      Keys& keys) {
  if (exists(folder / "tokenizer.json")) {
    for (auto& [name, value] : read_tokenizer(folder, config, reporter))
      io::gguf::set(keys, name, std::move(value));
  } else if (io::gguf::find(keys, kTokensKey) == nullptr) {
    fail((folder / "tokenizer.json").native(),
         "is missing; --tokenizer DIR names a folder that has it");
  } else if (const std::optional<std::string> end = folder.adapters_end()) {
    std::optional<Value> found;
    uint32_t id = 0;
    io::gguf::find(keys, kTokensKey)->for_each_item([&](const Value& token) {
      if (token.string() == *end) found = Value::u32(id);
      ++id;
    });
    if (!found) fail("the adapter's eos_token", io::brief(*end), " is not in the vocabulary");
    io::gguf::set(keys, "tokenizer.ggml.eos_token_id", *found);
  }
  Value names = Value::array(Kind::kString);
  for (const auto& [name, text] : folder.templates()) {
    const bool is_usual = name == kUsualTemplate;
    io::gguf::set(keys, kChatTemplateKey + (is_usual ? "" : "." + name), Value::text(text));
    if (!is_usual) names.append(Value::text(name));
  }
  if (names.size() > 0) io::gguf::set(keys, "tokenizer.chat_templates", names);
}

std::string template_file(const std::string& name) {
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
    fail("a chat template's name", io::brief(name), " cannot be a file's");
  return name == kUsualTemplate ? "chat_template.jinja"
                                : kTemplatesFolder + ("/" + name) + ".jinja";
}

}  // namespace mxfour::convert
