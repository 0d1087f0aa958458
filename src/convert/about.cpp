#include "convert/about.h"

#include <algorithm>
#include <sstream>

#include "core/fail.h"
#include "io/json.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

namespace gguf = io::gguf;
using gguf::Value;

std::string trimmed(const std::string& text) {
  constexpr auto kAround = " \t\"'[]";
  const size_t first = text.find_first_not_of(kAround);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(kAround) - first + 1);
}

/// As much of YAML as these keys are written in: `key: text`, `key: [a, b]`, and `- item` lines.
std::map<std::string, std::vector<std::string>> read_front_matter(const io::Path& card) {
  constexpr size_t kLongest = 65536;
  std::istringstream lines(io::read_text(card).substr(0, kLongest));
  std::map<std::string, std::vector<std::string>> found;
  std::string line;
  if (!std::getline(lines, line) || trimmed(line) != "---") return {};
  for (std::string key; std::getline(lines, line);) {
    line = line.substr(0, line.find(" #"));
    const std::string bare = trimmed(line);
    const size_t colon = line.find(':');
    if (bare == "---") return found;
    if (bare.starts_with("- ")) {
      found[key].push_back(trimmed(bare.substr(2)));
    } else if (colon != std::string::npos && line[0] != ' ' && line[0] != '#') {
      key = line.substr(0, colon);
      const char separator = line.find('[') == std::string::npos ? '\n' : ',';
      std::istringstream items(line.substr(colon + 1));
      for (std::string item; std::getline(items, item, separator);) {
        if (!trimmed(item).empty()) found[key].push_back(trimmed(item));
      }
    }
  }
  return {};
}

void add_card(const io::Path& path, gguf::Keys& keys) {
  if (!exists(path)) return;
  auto card = read_front_matter(path);
  for (const auto& [key, name] : {std::pair{"license", "general.license"},
                                  {"license_name", "general.license.name"},
                                  {"license_link", "general.license.link"}}) {
    std::string text;
    for (const std::string& item : card[key]) text += (text.empty() ? "" : ",") + item;
    if (!text.empty()) gguf::set(keys, name, Value::text(text));
  }
  card["tags"].insert(card["tags"].end(), card["pipeline_tag"].begin(), card["pipeline_tag"].end());
  for (const auto& [key, name] :
       {std::pair{"tags", "general.tags"}, {"language", "general.languages"}}) {
    Value list = Value::array(gguf::Kind::kString);
    for (const std::string& item : card[key]) list.append(Value::text(item));
    if (list.size() > 0) gguf::set(keys, name, std::move(list));
  }
}

void add_sampling(const io::Path& path, gguf::Keys& keys) {
  if (!exists(path)) return;
  const io::Json settings = io::read_json(path);
  for (const auto& [key, name] : kSampling) {
    const io::Json& value = io::member(settings, key);
    if (value.is_null()) continue;
    const std::string full = std::string("general.sampling.") + name;
    if (std::string_view(key) == "top_k") {
      keys.emplace_back(full, Value::i32(io::to_integer(path.native(), key, value, -1, INT32_MAX)));
      continue;
    }
    if (!value.is_number() || std::abs(value.get<double>()) > 1e6)
      fail(path.native(), key, " must be a number, got ", io::brief(value));
    keys.emplace_back(full, Value::f32(value));
  }
}

}  // namespace

void add_folder_keys(const io::Path& folder, gguf::Keys& keys) {
  add_card(folder / "README.md", keys);
  add_sampling(folder / "generation_config.json", keys);
}

void add_metadata(const io::Path& path, gguf::Keys& keys) {
  const auto reserved = {"general.architecture", "general.type", "general.alignment",
                         "general.file_type", "general.quantization_version"};
  const io::Json metadata = io::read_json(path);
  for (const auto& entry : metadata.items()) {
    const std::string& key = entry.key();
    if (!key.starts_with("general.") || key.size() > io::kMaxNameBytes ||
        std::count(reserved.begin(), reserved.end(), key) != 0) {
      fail(path.native(), key, " cannot be set; only descriptive general.* keys can");
    }
    if (entry.value().is_null() || entry.value().empty()) continue;
    if (!entry.value().is_array()) {
      gguf::set(keys, key, Value::text(io::to_text(path.native(), key, entry.value())));
      continue;
    }
    Value list = Value::array(gguf::Kind::kString);
    for (const io::Json& item : entry.value())
      list.append(Value::text(io::to_text(path.native(), "each item of " + key, item)));
    gguf::set(keys, key, std::move(list));
  }
}

}  // namespace mxfour::convert
