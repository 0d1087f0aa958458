// Joins the scheduler to the runner, and plans each batch while the one before it runs.
#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "core/sample_problem.h"
#include "engine/choices.h"
#include "engine/runner.h"

namespace mxfour {

struct Engine::State {
  engine::Limits limits;
  engine::Scheduler scheduler;
  std::deque<engine::Runner::Flight> flights;  // they keep their adapters until the runner is gone
  engine::Runner runner;
  std::optional<std::string> kernels;  // that filled the cache
  std::vector<Event> events;           // that have yet to be returned

  State(std::shared_ptr<const Model> model, EngineOptions options)
      : limits(engine::limits_of(*model, options)),
        scheduler(limits, engine::DraftSettings::of(*model, options)),
        runner(std::move(model), std::move(options)) {}

  void launch(const Context& context) {
    if (flights.empty()) runner.draft(scheduler.anchors(), context);
    std::vector<engine::Piece> batch = scheduler.plan();
    if (!batch.empty()) flights.push_back(runner.launch(std::move(batch), context));
  }

  [[nodiscard]] bool can_plan_ahead() const {
    const auto blocks = [](const engine::Piece& piece) {
      return piece.draws() && engine::needs_history(piece.job->request);
    };
    return runner.runs_ahead() && flights.size() == 1 &&
           std::ranges::none_of(flights[0].batch, blocks) &&
           !scheduler.awaits_drafts(flights[0].batch);
  }

  /// Runs until a batch has given its events.
  void advance(const Context& context) {
    if (flights.empty()) launch(context);
    if (flights.empty()) return;
    if (can_plan_ahead()) launch(context);
    flights.front().wait();
    const engine::Runner::Flight flight = std::move(flights.front());
    flights.pop_front();
    events = scheduler.commit(flight.batch, flight.results, kScoredARow);
    if (flights.empty() && runner.runs_ahead() && scheduler.is_unmasked()) launch(context);
  }

  void land() {
    for (; !flights.empty(); flights.pop_front()) flights.front().wait();
  }

  void restart() {
    scheduler.restart();
    land();
  }
};

EngineBytes engine_bytes(const Model& model, const EngineOptions& options) {
  return engine::Runner::bytes_of(model, options);
}

Engine::Engine(std::shared_ptr<const Model> model, EngineOptions options)
    : state_(std::make_unique<State>(std::move(model), std::move(options))) {}

Engine::~Engine() = default;

int64_t Engine::submit(Request request) {
  const Model& model = state_->runner.model();
  engine::check_request(request, model.vocabulary());
  if (request.adapter) model.check(*request.adapter);
  const int64_t total = std::ssize(request.prompt) + request.max_new_tokens;
  const auto refuse = [&](std::string_view what, int64_t limit) {
    fail("request", "the prompt has ", request.prompt.size(), " tokens, which with ",
         request.max_new_tokens, " new ones go past ", what, " of ", limit);
  };
  const int64_t room = int64_t{kPageTokens} * state_->limits.pages[kFull];
  if (total > model.architecture().context)
    refuse("the model's context", model.architecture().context);
  if (total - 1 > room) refuse("the engine's cache_tokens", room);  // the last token is not stored
  return state_->scheduler.submit(std::move(request));
}

void Engine::cancel(int64_t request) {
  state_->scheduler.end(request);
  std::erase_if(state_->events, [&](const Event& event) { return event.request == request; });
  if (!is_busy()) state_->land();
}

void Engine::allow(int64_t request, std::vector<uint32_t> allowed) {
  engine::Job* job = state_->scheduler.find(request);
  if (job == nullptr || job->request.allowed.empty() || allowed.empty())
    fail("request", "only one that is under way, and began with a mask, can get another mask");
  check_choice({.allowed = allowed}, state_->runner.model().vocabulary());
  job->request.allowed = std::move(allowed);
}

bool Engine::is_busy() const { return state_->scheduler.is_busy() || !state_->events.empty(); }

EngineLoad Engine::load() const { return state_->scheduler.load(); }

std::vector<Event> Engine::step(const Context& context) {
  State& state = *state_;
  if (state.kernels.value_or(context.kernels) != context.kernels) state.restart();  // other bits
  state.kernels = context.kernels;
  try {
    if (state.events.empty()) state.advance(context);
  } catch (...) {
    state.restart();
    throw;
  }
  // A stop is seen a step late, and the caller may now change weights.
  if (!state.scheduler.is_busy()) state.land();
  return std::exchange(state.events, {});
}

void Engine::rebind(std::shared_ptr<const Model> model) {
  state_->runner.rebind(std::move(model));
  state_->restart();
}

}  // namespace mxfour
