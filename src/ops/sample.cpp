#include <algorithm>

#include "core/words.h"
#include "mxfour/sampling.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr std::string_view kOp = "sample";

void check_edits(std::span<const LogitEdit> edits, int64_t vocabulary) {
  int32_t before = -1;
  for (const auto& [token, penalty, bias] : edits) {
    if (token <= before || token >= vocabulary)
      fail(kOp, "edits must name ascending tokens below ", vocabulary, ", got ", token);
    if (penalty <= 0 || !std::isfinite(penalty) || !(bias < INFINITY)) {
      fail(kOp, "a penalty must be positive and finite, and a bias below infinity; got ", penalty,
           " and ", bias);
    }
    before = token;
  }
}

}  // namespace

void check_choice(const Choice& choice, int64_t vocabulary) {
  const auto& [temperature, top_k, top_p, min_p, seed] = choice.sampling;
  if (temperature < 0 || !std::isfinite(temperature))
    fail(kOp, "temperature must be at least 0, got ", temperature);
  if (choice.tempers && !(temperature > kLeastTemperature))
    fail(kOp, "tempered log-probabilities need a temperature above 0");
  if (top_k < 0) fail(kOp, "top_k must be at least 0, got ", top_k);
  if (top_p < 0 || !(top_p <= 1)) fail(kOp, "top_p must be from 0 to 1, got ", top_p);
  if (min_p < 0 || !(min_p <= 1)) fail(kOp, "min_p must be from 0 to 1, got ", min_p);
  if (choice.position < 0) fail(kOp, "position must be at least 0, got ", choice.position);
  if (choice.given >= vocabulary) fail(kOp, "there is no token ", choice.given);
  const int64_t most = std::min<int64_t>(kMaxTopLogProbs, vocabulary);
  if (choice.top < 0 || choice.top > most)
    fail(kOp, "top_log_probs must be from 0 to ", most, ", got ", choice.top);
  if (!choice.allowed.empty() && std::ssize(choice.allowed) != ceil_div(vocabulary, 32))
    fail(kOp, "a mask must have ", ceil_div(vocabulary, 32), " words, got ", choice.allowed.size());
  check_edits(choice.edits, vocabulary);
}

std::vector<int32_t> plan_sampling(std::span<const Choice> choices, int64_t vocabulary, int rows) {
  std::vector<SampleRow> settings(std::max<size_t>(choices.size(), rows), {.position = -1});
  std::vector<int32_t> words(settings.size() * sizeof(SampleRow) / 4);
  const auto add = [&](auto items) {
    const auto at = static_cast<int32_t>(words.size());
    append_words(words, items);
    return items.empty() ? 0 : at;
  };
  for (size_t i = 0; i < choices.size(); ++i) {
    const Choice& choice = choices[i];
    const Sampling& sampling = choice.sampling;
    check_choice(choice, vocabulary);
    const bool is_greedy = choice.given >= 0 || !(sampling.temperature > kLeastTemperature);
    settings[i] = {.stream = scramble(scramble(sampling.seed) + choice.position),
                   .position = choice.position,
                   .given = choice.given,
                   .top = choice.top,
                   .sharpness = is_greedy ? 0 : 1 / sampling.temperature,
                   .top_k = static_cast<int>(std::min<int64_t>(sampling.top_k, vocabulary)),
                   .top_p = sampling.top_p,
                   .reach = Draw::steps(-std::log(sampling.min_p)),
                   .edits = add(choice.edits),
                   .edit_count = static_cast<int>(choice.edits.size()),
                   .allowed = add(choice.allowed),
                   .tempers = choice.tempers && !is_greedy ? 1 : 0};
  }
  if (!settings.empty())
    std::memcpy(words.data(), settings.data(), settings.size() * sizeof(SampleRow));
  return words;
}

int64_t sample_workspace_bytes(int64_t rows, int64_t vocabulary) {
  return rows * ceil_div(vocabulary, kSampleChunk) * int64_t{sizeof(ChunkSummary)};
}

void sample(const Tensor& logits, float scale, const Tensor& words, const Tensor& scored,
            const Context& context) {
  const Arguments arguments(kOp, logits.device);
  const float* values = arguments.floats("logits", logits, {kAny, kAny});
  const int64_t rows = logits.shape[0];
  const int64_t vocabulary = logits.shape[1];
  if (vocabulary < 1) fail(kOp, "there must be at least one logit");
  arguments.at_most("the vocabulary", vocabulary, kMaxSide);
  arguments.at_most("the number of rows", rows, 65535);
  arguments.at_most("the words of the rows' plans", rows * sizeof(SampleRow) / 4, words.size());
  const SampleProblem problem{
      .rows = static_cast<int>(rows),
      .vocabulary = static_cast<int>(vocabulary),
      .scale = scale,
      .logits = values,
      .words = arguments.aligned<int32_t>("words", words, DType::kInt32, {kAny}),
      .scored = arguments.dense<Scored>("scored", scored, {DType::kInt32}, {rows, kScoredARow, 2})};
  const Context resolved = arguments.resolve(context, sample_workspace_bytes(rows, vocabulary));
  if (rows > 0) arguments.backend().sample(problem, logits.device, resolved);
}

}  // namespace mxfour
