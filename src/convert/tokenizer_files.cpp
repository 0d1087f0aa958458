// A GGUF's tokenizer keys as the files that transformers reads.
#include <unordered_set>

#include "convert/about.h"
#include "convert/config.h"
#include "convert/tokenizer.h"
#include "core/fail.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::gguf::Kind;
using io::gguf::Value;

constexpr size_t kMaxAddedTokens = 65536;

/// The keys under tokenizer.ggml.
class Reader {
 public:
  Reader(std::string where, const io::gguf::Keys& keys) : where_(std::move(where)), keys_(&keys) {}

  [[nodiscard]] const Value* find(const std::string& name) const {
    return io::gguf::find(*keys_, "tokenizer.ggml." + name);
  }

  [[nodiscard]] std::string text(const std::string& name) const {
    return find(name) == nullptr ? "absent" : find(name)->describe();
  }

  /// Passes over a list that is absent.
  void for_each(const std::string& name, Kind kind,
                const std::function<void(const Value&)>& visit) const {
    if (find(name) == nullptr) return;
    if (find(name)->items() != kind) refuse("tokenizer.ggml." + name + " is not the usual list");
    find(name)->for_each_item(visit);
  }

  [[nodiscard]] std::string checked(const Value& text) const {
    if (text.kind != Kind::kString || !io::is_utf8(text.string()))
      refuse("its tokenizer holds something that is not UTF-8 text");
    return std::string(text.string());
  }

  [[noreturn]] void refuse(const std::string& reason) const { fail(where_, reason); }

 private:
  std::string where_;
  const io::gguf::Keys* keys_;
};

struct Token {
  std::string text;
  TokenUse use;
};

std::vector<Token> read_tokens(const Reader& reader) {
  std::vector<Token> tokens;
  reader.for_each("tokens", Kind::kString, [&](const Value& text) {
    tokens.push_back({reader.checked(text), TokenUse::kNormal});
  });
  size_t id = 0;
  reader.for_each("token_type", Kind::kI32, [&](const Value& use) {
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): GGUF has more uses than we name
    if (id < tokens.size()) tokens[id].use = static_cast<TokenUse>(use.integer().value_or(0));
    ++id;
  });
  if (id != tokens.size()) reader.refuse("tokenizer.ggml.token_type does not match its tokens");
  return tokens;
}

const Splitter& splitter_of(const Reader& reader) {
  for (const Splitter& splitter : splitters()) {
    if (splitter.splits_digits || splitter.composes) continue;  // no GGUF that is read has these
    if (reader.text("model") == "gpt2" && reader.text("pre") == splitter.name) return splitter;
  }
  reader.refuse("its tokenizer is " + reader.text("model") + " split by " + reader.text("pre") +
                ", which is not known here; give one with --tokenizer DIR");
}

Json byte_level(bool splits) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", false},
          {"trim_offsets", false},
          {"use_regex", splits}};
}

Json pre_tokenizer(const Splitter& splitter) {
  if (splitter.patterns.empty()) return byte_level(true);
  Json steps = Json::array();
  for (const std::string& pattern : splitter.patterns) {
    steps.push_back({{"type", "Split"},
                     {"pattern", {{"Regex", pattern}}},
                     {"behavior", "Isolated"},
                     {"invert", false}});
  }
  steps.push_back(byte_level(false));
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

/// Adds the first and last tokens, if the settings ask for them.
Json post_processor(const Json& settings, const Config& config) {
  Json specials = Json::object();
  const auto around = [&](const char* sequence, Json& steps) {
    const auto add = [&](const std::string& key) {
      if (io::member(settings, "add_" + key) != true || !settings.contains(key)) return;
      const std::string text = settings[key];
      specials[text] = {{"id", text},
                        {"ids", Json::array({config[key + "_id"]})},
                        {"tokens", Json::array({text})}};
      steps.push_back({{"SpecialToken", {{"id", text}, {"type_id", 0}}}});
    };
    add("bos_token");
    steps.push_back({{"Sequence", {{"id", sequence}, {"type_id", 0}}}});
    add("eos_token");
  };
  Json single = Json::array();
  around("A", single);
  Json pair = single;
  around("B", pair);
  if (specials.empty()) return byte_level(true);
  return {{"type", "TemplateProcessing"},
          {"single", single},
          {"pair", pair},
          {"special_tokens", specials}};
}

Json added_tokens(const Reader& reader, const std::vector<Token>& tokens) {
  Json added = Json::array();
  for (size_t id = 0; id < tokens.size(); ++id) {
    const auto& [text, use] = tokens[id];
    if (use == TokenUse::kNormal || use == TokenUse::kUnused) continue;
    if (added.size() == kMaxAddedTokens)
      reader.refuse("has more than the limit of " + std::to_string(added.size()) + " added tokens");
    added.push_back({{"id", id},
                     {"content", text},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false},
                     {"special", use != TokenUse::kUserDefined}});
  }
  return added;
}

/// Written as text, since a tree of the two large lists would take ten times the memory. Added
/// tokens are in the vocabulary too, which keeps their ids across gaps.
std::string model_text(const Reader& reader, const std::vector<Token>& tokens, bool whole_words) {
  std::string text =
      R"({"type":"BPE","ignore_merges":)" + Json(whole_words).dump() + R"(,"vocab":{)";
  const auto separate = [&] { text += text.back() == '{' || text.back() == '[' ? "\n" : ",\n"; };
  std::unordered_set<std::string_view> seen;
  for (size_t id = 0; id < tokens.size(); ++id) {
    if (tokens[id].use == TokenUse::kUnused) continue;
    if (!seen.insert(tokens[id].text).second)
      reader.refuse("the token " + io::brief(tokens[id].text) + " appears twice");
    separate();
    text += Json(tokens[id].text).dump() + ":" + std::to_string(id);
  }
  text += R"(},"merges":[)";
  reader.for_each("merges", Kind::kString, [&](const Value& merge) {
    separate();
    text += Json(reader.checked(merge)).dump();
    if (std::ssize(text) > io::kMaxTextBytes) reader.refuse("its merges are beyond the limit");
  });
  return text + "]}";
}

/// llama.cpp knows these by their text, and they end a turn as the end of the text does.
Json stop_ids(const std::vector<Token>& tokens, const Json& eos) {
  Json ids = eos.is_null() ? Json::array() : Json::array({eos});
  for (size_t id = 0; id < tokens.size(); ++id) {
    const std::string& text = tokens[id].text;
    if (eos != id && (text == "<|return|>" || text == "<|endoftext|>" || text == "<|call|>"))
      ids.push_back(id);
  }
  return ids;
}

Json generation_settings(const io::gguf::Keys& keys) {
  Json settings{{"do_sample", true}};
  for (const auto& [key, name] : kSampling) {
    const Json value = json_of(io::gguf::find(keys, std::string("general.sampling.") + name));
    if (value.is_number()) settings[key] = value;
  }
  return settings;
}

}  // namespace

Texts tokenizer_files(const io::gguf::Keys& keys, Config& config) {
  const Reader reader(config.where, keys);
  const Splitter& splitter = splitter_of(reader);
  const std::vector<Token> tokens = read_tokens(reader);
  Json settings{{"tokenizer_class", "PreTrainedTokenizerFast"},
                {"clean_up_tokenization_spaces", false},
                {"model_input_names", Json::array({"input_ids", "attention_mask"})}};
  Json generation = generation_settings(keys);
  for (const auto& [own, theirs] : kSpecialTokens) {
    const std::string key = std::string(own) + "_token";
    const std::string name = std::string(theirs) + "_token_id";
    if (reader.find(name) != nullptr) {
      const int64_t id = io::to_integer(config.where, "tokenizer.ggml." + name,
                                        json_of(reader.find(name)), 0, std::ssize(tokens) - 1);
      settings[key] = tokens[id].text;
      config.json[key + "_id"] = id;
      if (key == "bos_token" || key == "pad_token") generation[key + "_id"] = id;
    }
    if (const Json add = json_of(reader.find("add_" + key)); add.is_boolean())
      settings["add_" + key] = add;
  }
  if (const Json stops = stop_ids(tokens, config["eos_token_id"]); !stops.empty())
    generation["eos_token_id"] = stops;

  std::string whole = Json{
      {"version", "1.0"},
      {"added_tokens", added_tokens(reader, tokens)},
      {"pre_tokenizer", pre_tokenizer(splitter)},
      {"post_processor", post_processor(settings, config)},
      {"decoder",
       byte_level(true)}}.dump();
  whole.back() = ',';
  whole += "\n\"model\":" + model_text(reader, tokens, splitter.takes_whole_words) + "}\n";
  Texts texts{{"tokenizer_config.json", io::pretty(settings)},
              {"generation_config.json", io::pretty(generation)}};
  texts["tokenizer.json"] = std::move(whole);
  const std::string named = kChatTemplateKey + std::string(".");
  for (const auto& [key, value] : keys) {
    if (key == kChatTemplateKey) texts[template_file(kUsualTemplate)] = reader.checked(value);
    if (key.starts_with(named))
      texts[template_file(key.substr(named.size()))] = reader.checked(value);
  }
  return texts;
}

}  // namespace mxfour::convert
