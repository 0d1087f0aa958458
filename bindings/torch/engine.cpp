// The engine as torch.ops.mxfour_native. Python lets one thread in at a time.
#include "mxfour/engine.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "objects.h"

namespace mxfour::binding {
namespace {

using Integers = std::vector<int64_t>;
using Floats = std::vector<double>;

struct Session {
  Engine engine;
  TorchTensor like;  // on its device
  int64_t steps = 0;
  std::vector<Event> events;  // of the latest

  Session(std::shared_ptr<const Model> model, EngineOptions options, TorchTensor tensor)
      : engine(std::move(model), std::move(options)), like(std::move(tensor)) {}
};

/// `drafter` is a block drafter's number, 0 for none, or negative for n-grams.
EngineOptions options_of(int64_t cache_tokens, int64_t batch_tokens, int64_t sequences,
                         bool compresses_head, int64_t drafter, int64_t draft_tokens) {
  EngineOptions options{cache_tokens, saturated(batch_tokens), saturated(sequences),
                        compresses_head};
  if (drafter < 0) options.drafter = draft_ngram;
  if (drafter > 0) options.block_drafter = find<const BlockDrafter>(drafter);
  options.draft_tokens = saturated(draft_tokens);
  return options;
}

std::vector<uint32_t> mask_of(In allowed) {
  const std::span<const int32_t> words = host_words("mask", allowed);
  return {words.begin(), words.end()};
}

Integers bytes_op(int64_t model, int64_t cache_tokens, int64_t batch_tokens, int64_t sequences,
                  bool compresses_head, int64_t drafter, int64_t draft_tokens) {
  const auto [cache, buffers] = engine_bytes(
      *find<const Model>(model),
      options_of(cache_tokens, batch_tokens, sequences, compresses_head, drafter, draft_tokens));
  return {cache, buffers};
}

int64_t new_engine_op(int64_t model, int64_t cache_tokens, int64_t batch_tokens, int64_t sequences,
                      bool compresses_head, int64_t drafter, int64_t draft_tokens, In like) {
  EngineOptions options =
      options_of(cache_tokens, batch_tokens, sequences, compresses_head, drafter, draft_tokens);
  options.outside = run_experts_in_python;
  options.allocate = [like](int64_t bytes) {
    const auto tensor = std::make_shared<TorchTensor>(
        torch::stable::new_empty(like, {bytes}, torch::headeronly::ScalarType::Byte));
    return std::shared_ptr<void>(tensor, tensor->data_ptr());
  };
  return keep(std::make_shared<Session>(find<const Model>(model), std::move(options), like));
}

int64_t submit_op(int64_t session, In prompt, int64_t max_new_tokens, int64_t min_new_tokens,
                  double temperature, int64_t top_k, double top_p, double min_p, int64_t seed,
                  const Integers& stop_tokens, double repetition_penalty, double presence_penalty,
                  double frequency_penalty, const Integers& biased, const Floats& biases,
                  Maybe allowed, int64_t top_log_probs, bool prompt_log_probs,
                  bool tempered_log_probs, int64_t adapter) {
  const std::span<const int32_t> tokens = host_words("prompt", prompt);
  Request request{.prompt = {tokens.begin(), tokens.end()},
                  .max_new_tokens = saturated(max_new_tokens),
                  .min_new_tokens = saturated(min_new_tokens),
                  .sampling = sampling_of(temperature, top_k, top_p, min_p, seed),
                  .repetition_penalty = static_cast<float>(repetition_penalty),
                  .presence_penalty = static_cast<float>(presence_penalty),
                  .frequency_penalty = static_cast<float>(frequency_penalty),
                  .top_log_probs = saturated(top_log_probs),
                  .prompt_log_probs = prompt_log_probs,
                  .tempered_log_probs = tempered_log_probs,
                  .adapter = find<const Adapter>(adapter)};
  for (const int64_t token : stop_tokens) request.stop_tokens.push_back(saturated(token));
  for (size_t i = 0; i < biased.size(); ++i)
    request.logit_bias[saturated(biased[i])] = static_cast<float>(biases.at(i));
  if (allowed) request.allowed = mask_of(*allowed);
  return find<Session>(session)->engine.submit(std::move(request));
}

void cancel_op(int64_t session, int64_t request) { find<Session>(session)->engine.cancel(request); }

void allow_op(int64_t session, int64_t request, In allowed) {
  find<Session>(session)->engine.allow(request, mask_of(allowed));
}

void rebind_op(int64_t session, int64_t model) {
  find<Session>(session)->engine.rebind(find<const Model>(model));
}

Integers load_op(int64_t session) {
  const auto [running, waiting, held_pages, pages] = find<Session>(session)->engine.load();
  return {running, waiting, held_pages, pages};
}

/// Steps only if the caller has `seen` all steps so far, so an interrupt in Python loses nothing.
/// An event is seven integers and its tempered log-probability, and then its tokens and their
/// log-probabilities.
std::tuple<Integers, Floats> step_op(int64_t number, int64_t seen, const std::string& kernels) {
  const auto session = find<Session>(number);
  if (seen == session->steps) {
    session->events = session->engine.step(*Call(session->like, kernels));
    ++session->steps;
  }
  Integers integers;
  Floats floats;
  for (const Event& event : session->events) {
    integers.insert(
        integers.end(),
        {event.request, event.position, static_cast<int64_t>(event.ending), event.cached_tokens,
         event.drafted, event.accepted, std::ssize(event.top), event.token.token});
    floats.insert(floats.end(), {event.tempered_log_prob, event.token.log_prob});
    for (const Scored& likely : event.top) {
      integers.push_back(likely.token);
      floats.push_back(likely.log_prob);
    }
  }
  return {integers, floats};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxfour_native, m) {
  m.def(
      "engine_bytes(int model, int cache_tokens, int batch_tokens, int sequences, bool "
      "compresses_head, int drafter, int draft_tokens) -> int[]");
  m.def(
      "new_engine(int model, int cache_tokens, int batch_tokens, int sequences, bool "
      "compresses_head, int drafter, int draft_tokens, Tensor like) -> int");
  m.def(
      "submit(int engine, Tensor prompt, int max_new_tokens, int min_new_tokens, float "
      "temperature, "
      "int top_k, float top_p, float min_p, int seed, int[] stop_tokens, float repetition_penalty, "
      "float presence_penalty, float frequency_penalty, int[] biased, float[] biases, "
      "Tensor? allowed, int top_log_probs, bool prompt_log_probs, bool tempered_log_probs, int "
      "adapter) -> int");
  m.def("cancel(int engine, int request) -> ()");
  m.def("allow(int engine, int request, Tensor allowed) -> ()");
  m.def("rebind(int engine, int model) -> ()");
  m.def("engine_load(int engine) -> int[]");
  m.def("step(int engine, int seen, str kernels) -> (int[], float[])");
}

STABLE_TORCH_LIBRARY_IMPL(mxfour_native, CompositeExplicitAutograd, m) {
  m.impl("engine_bytes", TORCH_BOX(&bytes_op));
  m.impl("new_engine", TORCH_BOX(&new_engine_op));
  m.impl("submit", TORCH_BOX(&submit_op));
  m.impl("cancel", TORCH_BOX(&cancel_op));
  m.impl("allow", TORCH_BOX(&allow_op));
  m.impl("rebind", TORCH_BOX(&rebind_op));
  m.impl("engine_load", TORCH_BOX(&load_op));
  m.impl("step", TORCH_BOX(&step_op));
}

}  // namespace mxfour::binding
