#include "convert/deepseek_chat.h"

#include <map>

#include "core/fail.h"
#include "io/json.h"
#include "io/text.h"

namespace mxfour::convert {
namespace {

using io::Json;

constexpr auto kEncoder = "encoding/encoding_dsv4.py";

// It follows the values of `efforts`, `before_tools`, `after_tools` and `missing`. Each ! stands
// for DeepSeek's wide bar, and each ^ for its low mark. llama.cpp picks its parser of calls by the
// name `dsml_token`.
constexpr auto kBody = R"(
{%- set dsml_token = '!DSML!' -%}
{%- set thinks = enable_thinking is not defined or enable_thinking -%}
{%- set state = namespace(last_asked=-1, previous='', is_asked=false) -%}
{%- for message in messages -%}
  {%- if message.role in ['user', 'tool', 'developer'] -%}
    {%- set state.last_asked = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
{%- if missing and (tools or reasoning_effort) -%}
  {{- raise_exception(missing) -}}
{%- endif -%}
{{- '<!begin^of^sentence!>' -}}
{%- if reasoning_effort and reasoning_effort not in efforts -%}
  {{- raise_exception('reasoning_effort must be one of ' + efforts.keys() | list | join(', ')) -}}
{%- elif reasoning_effort and thinks -%}
  {{- efforts[reasoning_effort] -}}
{%- endif -%}
{%- if messages and messages[0].role == 'system' -%}
  {{- messages[0].content or '' -}}
{%- endif -%}
{%- if tools -%}
  {{- '\n\n' + before_tools -}}
  {%- for tool in tools -%}
    {{- ('' if loop.first else '\n') + tool.function | tojson -}}
  {%- endfor -%}
  {{- after_tools -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set is_kept = tools or loop.index0 >= state.last_asked -%}
  {%- set content = message.content or '' -%}
  {%- if message.role == 'system' -%}
    {{- '' if loop.first else content -}}
    {%- set state.is_asked = false -%}
  {%- elif message.role == 'developer' -%}
    {%- if is_kept or not thinks -%}
      {{- '<!User!>' + content -}}
      {%- set state.is_asked = true -%}
    {%- endif -%}
  {%- elif message.role in ['user', 'tool'] -%}
    {{- '\n\n' if state.previous in ['user', 'tool'] else '<!User!>' -}}
    {%- if message.role == 'tool' -%}
      {{- '<tool_result>' + (content if content is string else content | tojson) + '</tool_result>' -}}
    {%- else -%}
      {{- content -}}
    {%- endif -%}
    {%- set state.is_asked = true -%}
  {%- elif message.role == 'assistant' -%}
    {%- if state.is_asked -%}
      {{- '<!Assistant!>' + ('<think>' if thinks and is_kept else '</think>') -}}
    {%- endif -%}
    {%- if thinks and is_kept -%}
      {{- (message.reasoning_content or '') + '</think>' -}}
    {%- endif -%}
    {{- content -}}
    {%- if message.tool_calls -%}
      {{- '\n\n<' + dsml_token + 'tool_calls>\n' -}}
      {%- for call in message.tool_calls -%}
        {{- '<' + dsml_token + 'invoke name="' + call.function.name + '">\n' -}}
        {%- for name, value in call.function.arguments.items() -%}
          {{- '' if loop.first else '\n' -}}
          {{- '<' + dsml_token + 'parameter name="' + name + '" string="' -}}
          {{- ('true">' + value) if value is string else ('false">' + value | tojson) -}}
          {{- '</' + dsml_token + 'parameter>' -}}
        {%- endfor -%}
        {{- '\n</' + dsml_token + 'invoke>\n' -}}
      {%- endfor -%}
      {{- '</' + dsml_token + 'tool_calls>' -}}
    {%- endif -%}
    {{- '<!end^of^sentence!>' -}}
    {%- set state.is_asked = false -%}
  {%- else -%}
    {{- raise_exception('DeepSeek-V4 has no role ' + message.role) -}}
  {%- endif -%}
  {%- set state.previous = message.role -%}
{%- endfor -%}
{%- if add_generation_prompt and state.is_asked -%}
  {{- '<!Assistant!>' + ('<think>' if thinks else '</think>') -}}
{%- endif -%}
)";

std::string replaced(std::string text, const std::map<std::string, std::string>& changes) {
  for (const auto& [old, fresh] : changes) {
    for (size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += fresh.size())
      text.replace(at, old.size(), fresh);
  }
  return text;
}

/// A Python file's constants that are plain strings, or dictionaries of them.
class Constants {
 public:
  explicit Constants(const io::Path& file)
      : where_(file), text_(std::string("\n").append(io::read_text(file))) {}

  /// Null if there is none of that name.
  Json find(const std::string& name) {
    name_ = name;
    size_t at = std::string::npos;
    for (const char* after : {" =", "=", ":"}) at = std::min(at, text_.find('\n' + name + after));
    if (at == std::string::npos) return nullptr;
    rest_ = std::string_view(text_).substr(std::min(text_.find('=', at), text_.size() - 1) + 1);
    if (!take("{")) return whole_string();
    Json entries = Json::object();
    while (!take("}")) {
      const std::string key = strings();
      if (!take(":")) refuse();
      entries[key] = strings();
      take(",");
    }
    return entries;
  }

  [[noreturn]] void refuse() const {
    fail(where_, name_,
         " is not the plain text that was expected; give the model a "
         "chat_template.jinja");
  }

 private:
  /// Which nothing but a comment follows.
  std::string whole_string() {
    const bool is_wrapped = take("(");
    std::string text = is_wrapped ? strings() : literal();
    if (is_wrapped && !take(")")) refuse();
    const size_t next = rest_.find_first_not_of(' ');
    if (next != std::string::npos && rest_[next] != '\n' && rest_[next] != '#') refuse();
    return text;
  }

  /// Neighbours, which Python joins.
  std::string strings() {
    const bool is_wrapped = take("(");
    std::string text = literal();
    for (skip(); rest_.starts_with('"') || rest_.starts_with('\''); skip()) text += literal();
    if (is_wrapped && !take(")")) refuse();
    return text;
  }

  std::string literal() {
    std::string_view quote;
    for (const std::string_view each : {R"(""")", "'''", R"(")", "'"}) {
      if (quote.empty() && take(each)) quote = each;
    }
    if (quote.empty()) refuse();
    constexpr std::string_view kEscaped = R"(nt\"')";
    constexpr std::string_view kMeant = "\n\t\\\"'";
    std::string text;
    while (!rest_.starts_with(quote)) {
      const bool is_escape = rest_.starts_with('\\');
      if (rest_.size() < 2 || (is_escape && kEscaped.find(rest_[1]) == std::string::npos)) refuse();
      text += is_escape ? kMeant[kEscaped.find(rest_[1])] : rest_[0];
      rest_.remove_prefix(is_escape ? 2 : 1);
    }
    rest_.remove_prefix(quote.size());
    return text;
  }

  bool take(std::string_view word) {
    skip();
    const bool is_there = rest_.starts_with(word);
    if (is_there) rest_.remove_prefix(word.size());
    return is_there;
  }

  void skip() {
    while (!rest_.empty() && std::string_view(" \t\n#").find(rest_[0]) != std::string::npos)
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
  }

  std::string where_;
  std::string text_;
  std::string name_;
  std::string_view rest_;
};

Json paragraphs_of(const io::Path& encoder) {
  Constants constants(encoder);
  Json efforts = constants.find("REASONING_EFFORT_PROMPTS");
  if (efforts.is_null()) {  // the first releases have a paragraph for one level
    efforts = {{"high", ""}, {"max", constants.find("REASONING_EFFORT_MAX")}};
    if (!efforts["max"].is_string()) constants.refuse();
  }
  if (!efforts.is_object()) constants.refuse();

  const Json pattern = constants.find("TOOLS_TEMPLATE");
  if (!pattern.is_string()) constants.refuse();
  const std::string tools = replaced(pattern, {{"{dsml_token}", "\uFF5CDSML\uFF5C"},
                                               {"{thinking_start_token}", "<think>"},
                                               {"{thinking_end_token}", "</think>"}});
  constexpr std::string_view kSchemas = "{tool_schemas}";
  const size_t at = tools.find(kSchemas);
  if (at == std::string::npos || tools.find('{') != at || tools.rfind('{') != at)
    constants.refuse();
  return {{"efforts", efforts},
          {"before_tools", tools.substr(0, at)},
          {"after_tools", tools.substr(at + kSchemas.size())},
          {"missing", ""}};
}

}  // namespace

std::string deepseek_chat_template(const io::Path& folder) {
  const Json values =
      exists(folder / kEncoder)
          ? paragraphs_of(folder / kEncoder)
          : Json{{"missing", std::string("tools and reasoning_effort need the paragraphs in ") +
                                 kEncoder + ", which the model's folder lacks"}};
  std::string text;
  for (const auto& entry : values.items())
    text += "{%- set " + entry.key() + " = " + entry.value().dump() + " -%}\n";
  return text + replaced(kBody, {{"!", "\uFF5C"}, {"^", "\u2581"}});
}

}  // namespace mxfour::convert
