// Where a model's tokenizer and chat templates are.
#pragma once

#include "convert/model.h"
#include "convert/options.h"
#include "io/json.h"

namespace mxfour::convert {

constexpr auto kUsualTemplate = "default";
constexpr auto kTemplatesFolder = "additional_chat_templates";

/// Texts by name.
using Texts = std::map<std::string, std::string>;

/// --tokenizer, or the model's own folder, or for OpenAI's original/ the one above it. The files of
/// an adapter that is merged in come before the model's.
class TokenizerFolder {
 public:
  TokenizerFolder(const Model& model, const Options& options);

  [[nodiscard]] io::Path operator/(const std::string& name) const;

  /// tokenizer_config.json, or an empty object.
  [[nodiscard]] io::Json settings() const;

  /// As in transformers, their own files win over the settings. --chat-template wins over all.
  [[nodiscard]] Texts templates() const;

  /// The text of the token that ends the adapter's replies, if it names one.
  [[nodiscard]] std::optional<std::string> adapters_end() const;

 private:
  std::vector<io::Path> folders_;  // of which the last comes first
  io::Path adapter_;
  io::Path chat_template_;
};

/// A special token's text, which the settings may give as an object.
const std::string& token_text(const std::string& where, const std::string& key,
                              const io::Json& entry);

}  // namespace mxfour::convert
