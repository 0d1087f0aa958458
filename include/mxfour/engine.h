// Generation for any number of requests at once: continuous batching on a cache of pages.
//
// A request's tokens and log-probabilities follow from its own fields, the weights and the device.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "mxfour/block_drafter.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

struct Request {
  std::vector<int32_t> prompt;
  int max_new_tokens = 64;
  int min_new_tokens = 0;  ///< Before which no stop token is drawn
  Sampling sampling{};
  std::vector<int32_t> stop_tokens{};

  float repetition_penalty = 1;  ///< As LogitEdit's, for the prompt's tokens and the new ones
  float presence_penalty = 0;    ///< Subtracted once for a token among the new ones
  float frequency_penalty = 0;   ///< and for each time that it is
  std::map<int32_t, float> logit_bias{};
  std::vector<uint32_t> allowed{};  ///< As Choice's. Engine::allow() changes it between tokens.

  int top_log_probs = 0;
  bool prompt_log_probs = false;    ///< Such a prompt is computed whole, whatever is cached.
  bool tempered_log_probs = false;  ///< Of the new tokens; the temperature must be above 0.
  std::shared_ptr<const Adapter> adapter{};
};

enum class Ending { kNone, kStopToken, kLength, kNotFinite };

/// One new token, or one of a prompt whose log-probabilities were asked for.
struct Event {
  int64_t request = 0;
  int position = 0;  ///< The token's, which is past the prompt for a new one
  Scored token{};
  std::vector<Scored> top{};
  Ending ending = Ending::kNone;
  int cached_tokens = 0;        ///< Of the prompt, which did not have to be computed
  float tempered_log_prob = 0;  ///< If it was asked for
  int drafted = 0;              ///< The request's guesses so far that were checked
  int accepted = 0;             ///< and those of them that held
};

struct EngineOptions {
  int64_t cache_tokens = 0;  ///< Rounded up to whole pages
  int batch_tokens = 8192;   ///< The most in a step, and so the longest chunk of a prompt
  int sequences = 512;       ///< The most that run at once

  /// A GPU keeps a lossless 12-bit copy of the head, which steps of up to 64 sequences read
  /// instead. The host makes it in the first step, and again after each rebind().
  bool compresses_head = false;

  /// Device memory, 128-byte aligned on a GPU and 16-byte on the host. By default the device's own.
  std::function<std::shared_ptr<void>(int64_t bytes)> allocate{};
  OutsideExperts outside{};

  /// At most one of these. Guesses are checked where they promise more than they cost.
  Drafter drafter{};
  std::shared_ptr<const BlockDrafter> block_drafter{};
  int draft_tokens = 0;  ///< Above 0, so many of each draft are checked, whatever they promise.
};

struct EngineLoad {
  int running = 0;
  int waiting = 0;
  int64_t held_pages = 0;  ///< By requests. Those that only keep a prefix count as free.
  int64_t pages = 0;
};

/// What an engine takes for its cache, and for all else while no adapter is in use.
struct EngineBytes {
  int64_t cache = 0;
  int64_t buffers = 0;
};

EngineBytes engine_bytes(const Model& model, const EngineOptions& options);

/// For one thread at a time.
class Engine {
 public:
  Engine(std::shared_ptr<const Model> model, EngineOptions options);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Returns its number. Throws if it is malformed, or could never fit.
  int64_t submit(Request request);

  /// It gets no more events. A request that has ended is left alone.
  void cancel(int64_t request);

  /// The mask for the next tokens of a request that was submitted with one.
  void allow(int64_t request, std::vector<uint32_t> allowed);

  /// Whether any request has yet to end.
  [[nodiscard]] bool is_busy() const;

  [[nodiscard]] EngineLoad load() const;

  /// Returns one batch's events, which a chunk of a prompt may not have. On a GPU the next batch is
  /// running by then. The context needs no workspace. After an exception every request goes on.
  std::vector<Event> step(const Context& context);

  /// For weights that have changed or moved: drops the prefixes, and computes the running requests
  /// afresh. The cache must fit `model` as it did the one before.
  void rebind(std::shared_ptr<const Model> model);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
