// BPE tokenizers and their chat templates, between a folder's files and a GGUF's keys.
#pragma once

#include "convert/tokenizer_folder.h"

namespace mxfour::convert {

constexpr auto kChatTemplateKey = "tokenizer.chat_template";

enum class TokenUse : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// llama.cpp knows the ways of splitting text by name.
struct Splitter {
  std::string_view name;
  std::vector<std::string> patterns;  // applied in turn; with none, ByteLevel's own is
  bool takes_whole_words;             // that are in the vocabulary, without merging
  bool splits_digits = false;         // one by one, before all else
  bool composes = false;              // the text to NFC, which llama.cpp leaves to its user
};

const std::vector<Splitter>& splitters();

/// A special token's name in a folder, and in a GGUF.
constexpr std::pair<const char*, const char*> kSpecialTokens[] = {
    {"bos", "bos"},       {"eos", "eos"},     {"unk", "unknown"},
    {"sep", "seperator"}, {"pad", "padding"}, {"mask", "mask"}};  // sic

/// Sets the tokenizer.* keys for which the folder has files, with the list of tokens filled up to
/// the config's vocab_size. Unless `keys` has a vocabulary, the folder must.
void update_tokenizer(const TokenizerFolder& folder, const Config& config, const Reporter& reporter,
                      io::gguf::Keys& keys);

/// The file of a chat template.
std::string template_file(const std::string& name);

/// The way back, with generation_config.json. Adds the special ids to `config`.
Texts tokenizer_files(const io::gguf::Keys& keys, Config& config);

}  // namespace mxfour::convert
