#include "convert/tokenizer_folder.h"

#include "core/fail.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

using io::Json;
using io::member;

constexpr auto kSettings = "tokenizer_config.json";

Json read_if_present(const io::Path& path) {
  return exists(path) ? io::read_json(path) : Json::object();
}

Texts templates_in(const io::Path& folder) {
  Texts texts;
  if (exists(folder / "chat_template.jinja"))
    texts[kUsualTemplate] = io::read_text(folder / "chat_template.jinja");
  if (is_directory(folder / kTemplatesFolder)) {
    for (const auto& entry : std::filesystem::directory_iterator(folder / kTemplatesFolder)) {
      if (entry.path().extension() == ".jinja")
        texts[entry.path().stem()] = io::read_text(entry.path());
    }
  }
  for (const char* name : {kSettings, "chat_template.json"}) {
    if (!texts.empty()) break;
    const std::string where = folder / name;
    const Json own = member(read_if_present(where), "chat_template");
    if (!own.is_array() && !own.is_null())
      return {{kUsualTemplate, io::to_text(where, "chat_template", own)}};
    for (const Json& each : own) {
      texts[io::to_text(where, "a chat template's name", member(each, "name"))] =
          io::to_text(where, "a chat template", member(each, "template"));
    }
  }
  return texts;
}

}  // namespace

TokenizerFolder::TokenizerFolder(const Model& model, const Options& options)
    : chat_template_(options.chat_template) {
  if (!options.tokenizer.empty()) {
    if (!exists(options.tokenizer / "tokenizer.json"))
      fail(options.tokenizer.native(), "is not a folder with tokenizer.json");
    folders_ = {options.tokenizer};
    return;
  }
  const io::Path own = canonical(model.source);
  const bool looks_above = own.filename() == "original" && !exists(own / "tokenizer.json") &&
                           exists(own.parent_path() / "tokenizer.json");
  folders_ = {looks_above ? own.parent_path() : model.source};
  adapter_ = model.adapter;
  if (!adapter_.empty()) folders_.push_back(adapter_);
}

io::Path TokenizerFolder::operator/(const std::string& name) const {
  return (exists(folders_.back() / name) ? folders_.back() : folders_.front()) / name;
}

Json TokenizerFolder::settings() const {
  Json settings = Json::object();
  for (const io::Path& folder : folders_) settings.update(read_if_present(folder / kSettings));
  return settings;
}

Texts TokenizerFolder::templates() const {
  Texts texts;
  for (const io::Path& folder : folders_) {
    for (auto& [name, text] : templates_in(folder)) texts[name] = std::move(text);
  }
  if (!chat_template_.empty()) texts[kUsualTemplate] = io::read_text(chat_template_);
  return texts;
}

std::optional<std::string> TokenizerFolder::adapters_end() const {
  if (adapter_.empty()) return std::nullopt;
  const Json entry = member(read_if_present(adapter_ / kSettings), "eos_token");
  if (entry.is_null()) return std::nullopt;
  return token_text(adapter_ / kSettings, "eos_token", entry);
}

const std::string& token_text(const std::string& where, const std::string& key, const Json& entry) {
  return io::to_text(where, key, entry.is_object() ? member(entry, "content") : entry);
}

}  // namespace mxfour::convert
