#include "io/json.h"

#include <vector>

#include "core/fail.h"
#include "io/text.h"

namespace mxfour::io {
namespace {

/// The library's own builder has no limits, and lets a repeated key replace the first.
class Builder : public Json::json_sax_t {
 public:
  Builder(std::string_view where, const JsonTaker& take) : where_(where), take_(&take) {}

  Json result = Json::object();

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(Json::binary_t&) override { return false; }
  bool start_object(size_t) override { return open(Json::object()); }
  bool start_array(size_t) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& key) override {
    if (open_.back().value.contains(key)) fail(where_, brief(key), " appears twice");
    keys_.back() = key;
    return true;
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view text = error.what();
    fail(where_, "is not valid JSON: ", text.substr(text.find("] ") + 2, 200));
  }

 private:
  struct Open {
    Json value;
    int64_t kept_before;
  };

  bool open(Json container) {
    if (open_.size() == kMaxJsonDepth) fail(where_, "is nested more than ", kMaxJsonDepth, " deep");
    open_.push_back({std::move(container), kept_});
    keys_.emplace_back();
    return true;
  }

  bool close() {
    Open last = std::move(open_.back());
    open_.pop_back();
    keys_.pop_back();
    return add(std::move(last.value), last.kept_before);
  }

  bool add(Json value) { return add(std::move(value), kept_); }

  bool add(Json value, int64_t kept_before) {
    if (*take_ && (*take_)(keys_, value)) {
      kept_ = kept_before;
    } else if (++kept_ > kMaxJsonValues) {
      fail(where_, "has more than the limit of ", kMaxJsonValues, " values");
    } else if (open_.empty()) {
      result = std::move(value);
    } else if (open_.back().value.is_array()) {
      open_.back().value.push_back(std::move(value));
    } else {
      open_.back().value[keys_.back()] = std::move(value);
    }
    return true;
  }

  std::string_view where_;
  const JsonTaker* take_;
  std::vector<Open> open_;
  std::vector<std::string> keys_;
  int64_t kept_ = 0;
};

/// The library's lexer holds several copies of a string, or of a run of anything else.
void check_runs(std::string_view where, std::string_view text) {
  size_t last = 0;
  for (size_t at = 0; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (at - last > kMaxJsonRun)
      fail(where, "has a string, or a run without one, beyond the limit of ", kMaxJsonRun,
           " bytes");
    if (text[at] == '"') last = at;
  }
}

}  // namespace

Json parse_json(std::string_view where, std::string_view text, const JsonTaker& take) {
  check_runs(where, text);
  Builder builder(where, take);
  Json::sax_parse(text, &builder);
  if (!builder.result.is_object()) fail(where, "must hold a JSON object");
  return std::move(builder.result);
}

Json read_json(const Path& path, const JsonTaker& take) {
  return parse_json(path.native(), read_text(path), take);
}

const Json& member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string pretty(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string brief(const Json& value) {
  if (value.is_null()) return "nothing";
  return value.dump(-1, ' ', true, Json::error_handler_t::replace).substr(0, 120);
}

int64_t to_integer(std::string_view where, std::string_view what, const Json& value, int64_t low,
                   int64_t high) {
  const bool wraps = value.is_number_unsigned() && value.get<int64_t>() < 0;
  if (!value.is_number_integer() || wraps || value.get<int64_t>() < low ||
      value.get<int64_t>() > high) {
    fail(where, what, " must be an integer from ", low, " to ", high, ", got ", brief(value));
  }
  return value.get<int64_t>();
}

const std::string& to_text(std::string_view where, std::string_view what, const Json& value) {
  if (!value.is_string()) fail(where, what, " must be text, got ", brief(value));
  return value.get_ref<const std::string&>();
}

}  // namespace mxfour::io
