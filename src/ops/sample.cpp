#include "mxfour/decoding.h"
#include "ops/arguments.h"

namespace mxfour {

int64_t sample_workspace_bytes(int64_t rows, int64_t vocabulary) {
  return rows * ceil_div(vocabulary, kSampleChunk) * int64_t{sizeof(ChunkSummary)};
}

void sample(const Tensor& logits, const Sequences& sequences, const Context& context) {
  const Arguments arguments("sample", logits.device);
  const float* values = arguments.floats("logits", logits, {kAny, kAny});
  const int64_t rows = logits.shape[0];
  const int64_t vocabulary = logits.shape[1];
  if (vocabulary < 1) fail("sample", "there must be at least one logit");
  arguments.at_most("the vocabulary", vocabulary, kMaxSide);
  arguments.at_most("the number of sequences", rows, 65535);
  const auto integers = [&](std::string_view name, const Tensor& tensor) {
    return arguments.dense<int32_t>(name, tensor, {DType::kInt32}, {rows});
  };
  const SampleProblem problem{
      .rows = static_cast<int>(rows),
      .vocabulary = static_cast<int>(vocabulary),
      .logits = values,
      .settings = arguments.floats("settings", sequences.settings, {rows, 3}),
      .seeds = arguments.dense<int64_t>("seeds", sequences.seeds, {DType::kInt64}, {rows}),
      .ends = integers("ends", sequences.ends),
      .positions = integers("positions", sequences.positions),
      .tokens = integers("tokens", sequences.tokens),
      .log_probs = arguments.floats("log_probs", sequences.log_probs, {rows})};
  const Context resolved = arguments.resolve(context, sample_workspace_bytes(rows, vocabulary));
  if (rows > 0) arguments.backend().sample(problem, logits.device, resolved);
}

}  // namespace mxfour
