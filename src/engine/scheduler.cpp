#include "engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace mxfour::engine {
namespace {

/// The first position whose logits are wanted.
int first_output(const Job& job) {
  const bool scores = job.request.prompt_log_probs && job.scored < job.prompt() - 1;
  return scores ? job.scored : job.length() - 1;
}

bool has_drawn_all(const Job& job) {
  return job.length() - job.prompt() >= job.request.max_new_tokens;
}

}  // namespace

int64_t Scheduler::submit(Request request) {
  const auto job = std::make_shared<Job>();
  job->id = ++latest_;
  job->tokens = request.prompt;
  job->request = std::move(request);
  jobs_.emplace(job->id, job);
  waiting_.push_back(job);
  return job->id;
}

void Scheduler::end(int64_t id) {
  const auto found = jobs_.extract(id);
  if (found.empty()) return;
  Job& job = *found.mapped();
  job.is_over = true;
  publish(job);
  pages_.release(job.lease);
  if (std::erase(running_, found.mapped()) == 0)
    waiting_.erase(std::ranges::find(waiting_, found.mapped()));
}

Job* Scheduler::find(int64_t id) const {
  const auto found = jobs_.find(id);
  return found == jobs_.end() ? nullptr : found->second.get();
}

EngineLoad Scheduler::load() const {
  const int pages = limits_.pages[kFull] + limits_.pages[kWindowed];
  return {static_cast<int>(running_.size()), static_cast<int>(waiting_.size()),
          pages - pages_.free_pages(kFull) - pages_.free_pages(kWindowed), pages};
}

std::vector<Piece> Scheduler::plan() {
  std::vector<Piece> batch;
  Budget budget{limits_.tokens, limits_.sequences};
  bool admits = plan_running(budget, batch);
  while (admits && !waiting_.empty() && budget.tokens > 0 && budget.outputs > 0 &&
         std::ssize(running_) < limits_.sequences && waiting_.front()->pending == 0) {
    const std::shared_ptr<Job> job = waiting_.front();
    const std::optional<int> cached =
        pages_.admit(job->lease, job->tokens, first_output(*job), job->adapter());
    if (!cached) break;
    waiting_.pop_front();
    running_.push_back(job);
    job->computed = *cached;
    if (job->cached < 0) job->cached = *cached;
    const int end = pages_.advance(job->lease, *cached, reach(*job, budget));
    admits = end == job->length();
    take(job, end, budget, batch);
  }

  is_full_ = !waiting_.empty();
  if (drafts_.is_on()) add_drafts(batch);
  std::ranges::stable_sort(batch, {}, [](const Piece& piece) { return piece.job->adapter(); });
  return batch;
}

/// Returns whether every job got all that it wanted.
bool Scheduler::plan_running(Budget& budget, std::vector<Piece>& batch) {
  bool are_served = true;
  for (size_t i = 0; i < running_.size(); ++i) {
    const std::shared_ptr<Job> job = running_[i];
    if (has_drawn_all(*job)) continue;
    publish(*job);
    const int wanted = reach(*job, budget);
    int end = pages_.advance(job->lease, job->computed, wanted);
    while (end == job->computed && wanted > end) {
      preempt_newest();
      if (i == running_.size()) return false;
      are_served = false;
      end = pages_.advance(job->lease, job->computed, wanted);
    }
    are_served = are_served && end == job->length();
    if (end > job->computed) take(job, end, budget, batch);
  }
  return are_served;
}

int Scheduler::reach(const Job& job, const Budget& budget) {
  return std::min({job.length(), job.computed + budget.tokens,
                   std::max(job.computed, first_output(job)) + budget.outputs});
}

void Scheduler::take(const std::shared_ptr<Job>& job, int end, Budget& budget,
                     std::vector<Piece>& batch) {
  const Piece piece{job, job->computed, end - job->computed,
                    std::max(0, end - std::max(job->computed, first_output(*job)))};
  batch.push_back(piece);
  budget = {budget.tokens - piece.count, budget.outputs - piece.outputs};
  job->computed = end;
  job->trail = {.resumes = std::exchange(job->kept, kNoPage)};
  if (piece.outputs > 0) job->scored = end;
  if (piece.draws()) ++job->pending;
  // A chunk's keys are stored before anyone in its batch attends. A single token's are not.
  if (piece.count > 1) publish(*job);
}

/// Empty if the batch has more than steps. A mask is known for the next token alone.
std::vector<int> Scheduler::lengths_for(std::span<const Piece> batch) const {
  if (!std::ranges::all_of(batch, &Piece::is_step)) return {};
  std::vector<std::span<const Guess>> drafts;
  for (const auto& [job, start, count, outputs] : batch) {
    const bool can_draft = job->request.allowed.empty() && start + 1 == std::ssize(job->tokens);
    const int left = job->prompt() + job->request.max_new_tokens - job->length();
    drafts.emplace_back(job->guesses.data(),
                        can_draft ? std::min<size_t>(job->guesses.size(), left) : 0);
  }
  return drafts_.lengths(drafts, limits_.guesses);
}

bool Scheduler::awaits_drafts(std::span<const Piece> batch) const {
  return drafts_.is_on() &&
         (drafts_.length > 0 ||
          std::ranges::any_of(batch, [](const Piece& p) { return p.job->checking > 0; }) ||
          std::ranges::any_of(lengths_for(batch), std::identity{}) || wants_blocks());
}

/// Only before a batch of single steps.
bool Scheduler::wants_blocks() const {
  const auto count = static_cast<int>(running_.size());
  const auto is_decoding = [](const std::shared_ptr<Job>& job) {
    return job->computed + 1 == job->length() && job->computed >= job->prompt();
  };
  return (waiting_.empty() || is_full_) && std::ranges::all_of(running_, is_decoding) &&
         drafts_.wants_blocks(count, limits_.guesses);
}

std::vector<Job*> Scheduler::anchors() {
  std::vector<Job*> jobs;
  if (!wants_blocks()) return jobs;
  drafts_.note_blocks(static_cast<int>(running_.size()), limits_.guesses);
  for (const std::shared_ptr<Job>& job : running_) {
    const int end = job->computed + drafts_.block_rows;
    publish(*job);
    if (job->request.allowed.empty() && pages_.advance(job->lease, job->computed, end) == end)
      jobs.push_back(job.get());
  }
  return jobs;
}

bool Scheduler::is_unmasked() const {
  return std::ranges::all_of(running_,
                             [](const auto& job) { return job->request.allowed.empty(); });
}

/// A trail lasts for the next batch, which has every job of this one that is still running: older
/// ones go first, and they all need one token.
void Scheduler::add_drafts(std::span<Piece> batch) {
  trail_turn_ ^= 1;
  int spare = limits_.pages[kWindowed] + trail_turn_ * limits_.guesses;
  for (auto piece = batch.begin(); const int length : lengths_for(batch)) {
    auto& [job, start, count, outputs] = *piece++;
    job->computed = pages_.advance(job->lease, start, start + 1 + length);
    outputs = count = job->computed - start;
    job->checking = count - 1;
    if (limits_.has_trails && count > 1) job->trail.first = std::exchange(spare, spare + count - 1);
  }
}

void Scheduler::publish(Job& job) {
  pages_.publish(job.lease,
                 std::span(job.tokens).first(std::min<size_t>(job.computed, job.tokens.size())));
}

void Scheduler::preempt_newest() {
  Job& job = *waiting_.emplace_front(std::move(running_.back()));
  running_.pop_back();
  publish(job);
  pages_.release(job.lease);
  job.computed = 0;
  job.kept = kNoPage;
}

std::vector<Event> Scheduler::commit(std::span<const Piece> batch, const Scored* results,
                                     int stride) {
  std::vector<Event> events;
  drafts_.note_step();
  for (const auto& [job, start, count, outputs] : batch) {
    if (outputs == 0) continue;
    job->drafted += job->checking;
    // A guess that fails takes `computed` back, which voids the rows after it.
    const bool checks = job->checking > 0;
    for (int position = start + count - outputs; position < start + count; ++position) {
      if (!job->is_over && (!checks || position < job->computed))
        events.push_back(record(*job, position, {results, results + stride}));
      results += stride;
    }
    if (drafts_.function && !job->is_over && std::ssize(job->tokens) > job->prompt())
      job->expect(drafts_.function(job->tokens));
  }
  return events;
}

Event Scheduler::record(Job& job, int position, std::span<const Scored> row) {
  const Request& request = job.request;
  const Scored* result = row.data();
  Event event{job.id,        position + 1,
              *result,       {result + 1, result + 1 + request.top_log_probs},
              Ending::kNone, job.cached};
  job.reported = position + 1;
  if (event.position >= job.prompt()) {
    if (request.tempered_log_probs) event.tempered_log_prob = row.back().log_prob;
    judge_guess(job, result->token);
    job.tokens.push_back(result->token);
    if (std::ssize(job.tokens) - job.prompt() == request.max_new_tokens)
      event.ending = Ending::kLength;
    if (std::ranges::count(request.stop_tokens, result->token) > 0)
      event.ending = Ending::kStopToken;
  }
  event.drafted = job.drafted;
  event.accepted = job.accepted;
  if (std::isnan(result->log_prob)) event.ending = Ending::kNotFinite;
  if (event.ending != Ending::kNone) end(job.id);
  return event;
}

/// Also one that was not checked: so the odds are known before any row is spent on them.
void Scheduler::judge_guess(Job& job, int32_t token) {
  const bool holds = !job.guesses.empty() && job.guesses.front().token == token;
  if (!job.guesses.empty()) drafts_.note(job.guesses.front(), job.place++, holds);
  job.guesses.erase(job.guesses.begin(), holds ? job.guesses.begin() + 1 : job.guesses.end());
  if (holds && job.checking > 0) {  // then the next row draws too
    --job.checking;
    ++job.accepted;
    if (job.trail.first >= 0) ++job.trail.first;
  } else {
    if (job.checking > 0) job.kept = job.trail.first;
    job.computed -= std::exchange(job.checking, 0);
    --job.pending;
  }
}

void Scheduler::restart() {
  while (!running_.empty()) preempt_newest();
  for (const std::shared_ptr<Job>& job : waiting_) {
    job->pending = job->checking = 0;
    job->scored = job->reported;
  }
  pages_.forget_prefixes();
}

}  // namespace mxfour::engine
