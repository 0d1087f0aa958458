#include "engine/choices.h"

#include <cmath>

#include "core/fail.h"

namespace mxfour::engine {
namespace {

constexpr std::string_view kWhere = "request";

bool has_penalties(const Request& request) {
  return request.repetition_penalty != 1 || request.presence_penalty != 0 ||
         request.frequency_penalty != 0;
}

}  // namespace

void check_request(const Request& request, int64_t vocabulary) {
  if (request.prompt.empty()) fail(kWhere, "the prompt is empty");
  if (request.max_new_tokens < 1)
    fail(kWhere, "max_new_tokens must be at least 1, got ", request.max_new_tokens);
  if (request.min_new_tokens < 0)
    fail(kWhere, "min_new_tokens must be at least 0, got ", request.min_new_tokens);
  if (request.repetition_penalty <= 0 || !std::isfinite(request.repetition_penalty))
    fail(kWhere, "repetition_penalty must be positive, got ", request.repetition_penalty);
  if (!std::isfinite(request.presence_penalty) || !std::isfinite(request.frequency_penalty))
    fail(kWhere, "presence_penalty and frequency_penalty must be finite");
  const auto check_token = [&](std::string_view name, int32_t token) {
    if (token < 0 || token >= vocabulary)
      fail(kWhere, name, " must have ids from 0 to ", vocabulary - 1, ", got ", token);
  };
  for (const int32_t token : request.prompt) check_token("the prompt", token);
  for (const int32_t token : request.stop_tokens) check_token("stop_tokens", token);
  for (const auto& [token, bias] : request.logit_bias) {
    check_token("logit_bias", token);
    if (!(bias < INFINITY)) fail(kWhere, "logit_bias must be below infinity, got ", bias);
  }
  check_choice({.sampling = request.sampling,
                .top = request.top_log_probs,
                .allowed = request.allowed,
                .tempers = request.tempered_log_probs},
               vocabulary);
}

bool needs_history(const Request& request) {
  return has_penalties(request) || !request.allowed.empty();
}

Choice choice_at(const Job& job, int position, std::vector<LogitEdit>& edits) {
  const Request& request = job.request;
  Choice choice{.sampling = request.sampling, .position = position, .top = request.top_log_probs};
  const int drawn = position + 1 - job.prompt();
  if (drawn < 0) {
    choice.given = job.tokens[position + 1];
    return choice;
  }
  std::map<int32_t, LogitEdit> by_token;
  if (has_penalties(request)) {
    for (int i = job.prompt(); i <= position; ++i) {
      const auto [entry, is_first] = by_token.try_emplace(job.token(i));
      entry->second.bias -= request.frequency_penalty + (is_first ? request.presence_penalty : 0);
    }
  }
  for (int i = 0; request.repetition_penalty != 1 && i <= position; ++i)
    by_token[job.token(i)].penalty = request.repetition_penalty;
  for (const auto& [token, bias] : request.logit_bias) by_token[token].bias += bias;
  if (drawn < request.min_new_tokens) {
    for (const int32_t token : request.stop_tokens) by_token[token].bias = -INFINITY;
  }
  for (const auto& [token, edit] : by_token) edits.push_back({token, edit.penalty, edit.bias});
  choice.edits = edits;
  choice.allowed = request.allowed;
  choice.tempers = request.tempered_log_probs;
  return choice;
}

}  // namespace mxfour::engine
