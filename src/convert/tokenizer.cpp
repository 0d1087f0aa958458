// A byte-level BPE tokenizer and its chat template, as GGUF keys.
#include "convert/model.h"
#include "core/fail.h"
#include "io/json.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;
using io::gguf::Keys;
using io::gguf::Kind;
using io::gguf::Value;

enum class Use : uint8_t { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5 };

// The pattern by which o200k splits text.
constexpr std::string_view kGpt4oPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Takes the two large lists as they stream by.
class Vocabulary {
 public:
  Vocabulary(std::string where, int64_t size)
      : where_(std::move(where)), tokens_(size), uses_(size, Use::kUnused) {}

  bool take(std::span<const std::string> keys, const Json& value) {
    if (keys.size() != 3 || keys[0] != "model") return false;
    if (keys[1] == "vocab") place(value, keys[2], Use::kNormal);
    if (keys[1] == "merges") merges_.append(Value::text(merge_of(value)));
    return keys[1] == "vocab" || keys[1] == "merges";
  }

  void add(const Json& added) {
    const std::string& text =
        io::to_text(where_, "an added token's content", member(added, "content"));
    const bool is_control =
        member(added, "special") == true || (text.starts_with("<|") && text.ends_with("|>"));
    place(member(added, "id"), text, is_control ? Use::kControl : Use::kUserDefined);
  }

  [[nodiscard]] std::optional<int64_t> find(const std::string& text) const {
    for (int64_t id = std::ssize(tokens_) - 1; id >= 0; --id) {
      if (uses_[id] != Use::kUnused && tokens_[id] == text) return id;
    }
    return std::nullopt;
  }

  void write(Keys& keys) {
    Value tokens = Value::array(Kind::kString);
    Value uses = Value::array(Kind::kI32);
    for (size_t id = 0; id < tokens_.size(); ++id) {
      tokens.append(
          Value::text(uses_[id] == Use::kUnused ? "[PAD" + std::to_string(id) + "]" : tokens_[id]));
      uses.append(Value::i32(static_cast<int>(uses_[id])));
    }
    keys.emplace_back("tokenizer.ggml.tokens", std::move(tokens));
    keys.emplace_back("tokenizer.ggml.token_type", std::move(uses));
    if (merges_ != Value::array(Kind::kString))
      keys.emplace_back("tokenizer.ggml.merges", std::move(merges_));
  }

 private:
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

/// llama.cpp knows the ways of splitting text by name.
std::string splitter_name(const std::string& where, const Json& tokenizer) {
  const auto is_byte_level = [](const Json& step, bool splits) {
    return member(step, "type") == "ByteLevel" && member(step, "add_prefix_space") == false &&
           (member(step, "use_regex") != false) == splits;
  };
  const Json& whole = member(tokenizer, "pre_tokenizer");
  const Json& steps = member(whole, "pretokenizers");
  if (member(member(tokenizer, "model"), "type") == "BPE" &&
      member(tokenizer, "normalizer").is_null()) {
    if (is_byte_level(whole, true)) return "gpt-2";
    if (steps.is_array() && steps.size() == 2 && is_byte_level(steps[1], false) &&
        member(member(steps[0], "pattern"), "Regex") == Json(kGpt4oPattern)) {
      return "gpt-4o";
    }
  }
  fail(where,
       "is not a byte-level BPE that splits text as o200k or GPT-2 does, so llama.cpp would "
       "tokenise differently");
}

Json read_if_present(const io::Path& path) {
  return exists(path) ? io::read_json(path) : Json::object();
}

void add_special_ids(const io::Path& folder, const Json& settings, const Vocabulary& vocabulary,
                     int64_t size, Keys& keys) {
  constexpr std::pair<const char*, const char*> kNames[] = {
      {"bos", "bos"},       {"eos", "eos"},     {"unk", "unknown"},
      {"sep", "seperator"}, {"pad", "padding"}, {"mask", "mask"}};
  const std::string where = folder / "tokenizer_config.json";
  const Json config = io::read_json(folder / "config.json");
  for (const auto& [own, theirs] : kNames) {  // "seperator" is the format's spelling
    const std::string key = std::string(own) + "_token";
    const Json& entry = member(settings, key);
    std::optional<int64_t> id;
    if (!entry.is_null()) {
      id = vocabulary.find(
          io::to_text(where, key, entry.is_object() ? member(entry, "content") : entry));
      if (!id) fail(where, key, " is ", io::brief(entry), ", which is not in the vocabulary");
    } else if (const Json& number = member(config, key + "_id");
               !number.is_null() && !number.is_array()) {
      id = io::to_integer((folder / "config.json").native(), key + "_id", number, 0, size - 1);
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

std::string chat_template(const io::Path& folder, const Json& settings) {
  if (const Json& own = member(settings, "chat_template"); !own.is_null()) {
    return io::to_text((folder / "tokenizer_config.json").native(), "chat_template", own);
  }
  if (exists(folder / "chat_template.jinja")) return io::read_text(folder / "chat_template.jinja");
  const io::Path wrapped = folder / "chat_template.json";
  if (!exists(wrapped)) return "";
  return io::to_text(wrapped.native(), "chat_template",
                     member(io::read_json(wrapped), "chat_template"));
}

}  // namespace

Keys read_tokenizer(const io::Path& folder, int64_t vocabulary, const Reporter& reporter) {
  const std::string where = folder / "tokenizer.json";
  Vocabulary tokens(where, vocabulary);
  const Json tokenizer =
      io::read_json(where, [&](auto keys, const Json& value) { return tokens.take(keys, value); });
  for (const Json& added : member(tokenizer, "added_tokens")) tokens.add(added);
  const Json& after = member(tokenizer, "post_processor");
  if (!after.is_null() && member(after, "type") != "ByteLevel" &&
      member(after, "special_tokens") != Json::object()) {
    reporter.warn(where +
                  ": tokens that its post_processor adds are not carried over; set add_bos_token "
                  "in tokenizer_config.json");
  }

  Keys keys{{"tokenizer.ggml.model", Value::text("gpt2")},
            {"tokenizer.ggml.pre", Value::text(splitter_name(where, tokenizer))}};
  tokens.write(keys);
  const Json settings = read_if_present(folder / "tokenizer_config.json");
  add_special_ids(folder, settings, tokens, vocabulary, keys);
  if (const std::string text = chat_template(folder, settings); !text.empty()) {
    keys.emplace_back("tokenizer.chat_template", Value::text(text));
  } else {
    reporter.warn(folder.native() + " has no chat template");
  }
  return keys;
}

}  // namespace mxfour::convert
