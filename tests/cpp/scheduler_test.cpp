// The scheduler and the page table, on a device that stores a hash of each position's history in
// place of its key, and checks every key that a token sees.
#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace mxfour::engine {
namespace {

constexpr int kVocabulary = 50;
constexpr int kBlockRows = 6;

uint64_t mixed(uint64_t history, uint64_t token) {
  history = (history + token + 1) * 0x9E3779B97F4A7C15;
  return history ^ history >> 29;
}

Scored drawn_after(uint64_t history) { return {static_cast<int32_t>(history % kVocabulary), -1}; }

/// What a request gives when it runs alone.
struct Truth {
  std::vector<int32_t> tokens;
  std::vector<uint64_t> keys;
  int next_event;

  explicit Truth(const Request& request)
      : tokens(request.prompt),
        next_event(request.prompt_log_probs ? 1 : static_cast<int>(tokens.size())) {
    uint64_t history = request.adapter ? request.adapter->id() : 0;
    for (const int32_t token : tokens) keys.push_back(history = mixed(history, token));
    for (int i = 0; i < request.max_new_tokens; ++i) {
      tokens.push_back(drawn_after(history).token);
      keys.push_back(history = mixed(history, tokens.back()));
      if (std::ranges::count(request.stop_tokens, tokens.back()) > 0) break;
    }
    length = static_cast<int>(tokens.size());
    keys.push_back(mixed(history, 0));  // a stop is seen late
  }

  int length;
};

class Simulation {
 public:
  explicit Simulation(int seed)
      : random_(seed), limits_(draw_limits()), scheduler_(limits_, drafts_for(seed)) {
    for (const LayerKind kind : {kFull, kWindowed}) cache_[kind].resize(limits_.pages[kind]);
    for (std::vector<int32_t>& stem : stems_) stem = text(room());
  }

  void run() {
    for (int step = 0; step < 300 || scheduler_.is_busy(); ++step) {
      if (step < 300) disturb();
      if (flights_.empty() || between(0, 3) > 0) launch();
      if (flights_.size() == 1 && between(0, 1) > 0) launch();
      land();
      if (testing::Test::HasFailure()) return;
    }
    for (const LayerKind kind : {kFull, kWindowed})
      EXPECT_EQ(scheduler_.pages().free_pages(kind), limits_.pages[kind]) << "pages have leaked";
    EXPECT_TRUE(live_.empty());
  }

  int reuses = 0;
  int preemptions = 0;
  int endings = 0;
  int accepted = 0;
  int rejected = 0;

 private:
  struct Flight {
    std::vector<Piece> batch;
    std::vector<Scored> results;
  };

  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  [[nodiscard]] int room() const { return limits_.pages[kFull] * kPageTokens; }

  std::vector<int32_t> text(int length) {
    std::vector<int32_t> tokens(length);
    for (int32_t& token : tokens) token = between(0, kVocabulary - 1);
    return tokens;
  }

  Limits draw_limits() {
    const int pages = between(1, 14);
    const int window = between(0, 2) == 0 ? 0 : between(1, 100);
    const int least = std::min(pages, (window + kPageTokens - 1) / kPageTokens + 2);
    return {{pages, window == 0 ? 0 : between(least, pages)},
            window,
            between(1, 150),
            between(1, 9),
            between(0, 20),
            true};
  }

  DraftSettings drafts_for(int seed) {
    if (seed % 3 == 0) return {};
    if (seed % 3 == 1) return {[this](auto tokens) { return guess(tokens); }};
    return {.block_rows = kBlockRows, .block_guesses = kBlockRows, .block_cost = {0.1}};
  }

  /// Mostly right, for a request without an adapter.
  std::vector<Guess> guess(std::span<const int32_t> tokens) {
    uint64_t history = 0;
    for (const int32_t token : tokens) history = mixed(history, token);
    std::vector<Guess> draft(between(0, kMaxDraftTokens));
    for (Guess& next : draft) {
      next = {drawn_after(history).token ^ (between(0, 4) == 0 ? 1 : 0), between(0, 1)};
      history = mixed(history, next.token);
    }
    return draft;
  }

  void disturb() {
    if (live_.size() < 20 && between(0, 2) == 0) submit();
    if (!live_.empty() && between(0, 19) == 0) {
      const auto chosen = std::next(live_.begin(), between(0, static_cast<int>(live_.size()) - 1));
      scheduler_.end(chosen->first);
      live_.erase(chosen);
    }
    if (between(0, 149) > 0) return;
    // As if the weights had changed.
    scheduler_.restart();
    flights_.clear();
    idle_ = 0;
    for (auto& pages : cache_) std::ranges::fill(pages, Page{});
  }

  void submit() {
    Request request{stems_[between(0, 1)]};
    request.prompt.resize(between(1, room()));
    request.prompt[between(0, static_cast<int>(request.prompt.size()) - 1)] ^= between(0, 1);
    request.max_new_tokens =
        between(1, std::min(70, room() + 1 - static_cast<int>(request.prompt.size())));
    request.stop_tokens = text(between(0, 1));
    request.prompt_log_probs = between(0, 5) == 0;
    request.adapter = between(0, 3) == 0 ? adapter_ : nullptr;
    live_.emplace(scheduler_.submit(request), request);
  }

  uint64_t& key(const Job& job, LayerKind kind, int position) {
    return cache_[kind].at(
        job.lease.pages[kind].at(position / kPageTokens))[position % kPageTokens];
  }

  void launch() {
    if (flights_.size() == 2 || (!flights_.empty() && scheduler_.awaits_drafts(flights_[0].batch)))
      return;
    if (flights_.empty()) draft_blocks();
    Flight flight{scheduler_.plan(), {}};
    check_progress(flight.batch);
    for (const Piece& piece : flight.batch) keep_states(piece);
    for (const Piece& piece : flight.batch) resume(piece);
    for (const Piece& piece : flight.batch) keep_own_state(piece);
    // A chunk's keys are there for the whole batch, and a single token's for itself alone.
    for (const Piece& piece : flight.batch) {
      if (piece.count > 1) store(piece);
    }
    for (const Piece& piece : flight.batch) attend(piece, flight.results);
    for (const Piece& piece : flight.batch) store(piece);
    if (!flight.batch.empty()) flights_.push_back(std::move(flight));
  }

  /// A block spoils the keys that it takes the place of.
  void draft_blocks() {
    for (Job* job : scheduler_.anchors()) {
      for (int i = 0; i < kBlockRows; ++i) key(*job, kFull, job->computed + i) = 0;
      job->expect(guess(job->tokens));
    }
  }

  // The states are as DeepSeek-V4's compressors'. All trails are written before any is read.
  void keep_states(const Piece& piece) {
    const int first = piece.job->trail.first;
    for (int i = 0; first >= 0 && i + 1 < piece.count; ++i) {
      ASSERT_GE(first, limits_.pages[kWindowed]);
      ASSERT_LT(first + i, limits_.with_trails()[kWindowed]);
      trails_[first + i] = new_key(piece, piece.start + i);
    }
  }

  void resume(const Piece& piece) {
    const Job& job = *piece.job;
    if (piece.start % kPageTokens == 0) return;
    ASSERT_EQ(job.trail.resumes >= 0 ? trails_.at(job.trail.resumes) : states_.at(job.id),
              new_key(piece, piece.start - 1));
  }

  void keep_own_state(const Piece& piece) {
    states_[piece.job->id] = new_key(piece, piece.start + piece.count - 1);
  }

  void check_progress(std::span<const Piece> batch) {
    int tokens = 0;
    int rows = 0;
    int guesses = 0;
    for (const auto& [job, start, count, outputs] : batch) {
      tokens += count - job->checking;
      rows += outputs - job->checking;
      guesses += job->checking;
      preemptions += start < reached_[job->id] ? 1 : 0;
      reached_[job->id] = start + count - job->checking;
      if (job->id == live_.begin()->first) idle_ = 0;
    }
    EXPECT_LE(tokens, limits_.tokens);
    EXPECT_LE(rows, limits_.sequences);
    EXPECT_LE(guesses, limits_.guesses);
    if (!live_.empty()) {
      EXPECT_LT(idle_++, 8) << "the oldest request starves";
    }
  }

  /// A guess has the key of its own history.
  uint64_t new_key(const Piece& piece, int position) {
    const int last_known = piece.job->checking > 0 ? std::min(position, piece.start) : position;
    uint64_t history = live_.at(piece.job->id).keys.at(last_known);
    for (int i = last_known + 1; i <= position; ++i) history = mixed(history, piece.job->token(i));
    return history;
  }

  void store(const Piece& piece) {
    for (int position = piece.start; position < piece.start + piece.count; ++position) {
      key(*piece.job, kFull, position) = new_key(piece, position);
      if (limits_.window > 0) key(*piece.job, kWindowed, position) = new_key(piece, position);
    }
  }

  void attend(const Piece& piece, std::vector<Scored>& results) {
    const Truth& truth = live_.at(piece.job->id);
    const int end = piece.start + piece.count;
    for (int position = 0; position < (piece.count > 1 ? end : piece.start); ++position) {
      ASSERT_EQ(key(*piece.job, kFull, position), new_key(piece, position));
      if (limits_.window > 0 && position > piece.start - limits_.window) {
        ASSERT_EQ(key(*piece.job, kWindowed, position), new_key(piece, position));
      }
    }
    for (int position = end - piece.outputs; position < end; ++position) {
      results.push_back(position + 1 < piece.job->prompt() ? Scored{truth.tokens[position + 1], -1}
                                                           : drawn_after(new_key(piece, position)));
    }
  }

  /// Each event comes once, in order.
  void land() {
    if (flights_.empty()) return;
    for (const Event& event : scheduler_.commit(flights_[0].batch, flights_[0].results.data(), 1)) {
      Truth& truth = live_.at(event.request);
      ASSERT_EQ(event.position, truth.next_event++);
      ASSERT_EQ(event.token.token, truth.tokens.at(event.position));
      ASSERT_EQ(event.ending != Ending::kNone, truth.next_event == truth.length);
      if (event.ending == Ending::kNone) continue;
      ++endings;
      accepted += event.accepted;
      rejected += event.drafted - event.accepted;
      reuses += event.cached_tokens > 0 ? 1 : 0;
      live_.erase(event.request);
    }
    flights_.pop_front();
  }

  using Page = std::array<uint64_t, kPageTokens>;

  std::mt19937 random_;
  Limits limits_;
  Scheduler scheduler_;
  std::shared_ptr<const Adapter> adapter_ = std::make_shared<Adapter>(std::vector<LayerAdapter>{});
  std::array<std::vector<int32_t>, 2> stems_;
  ByKind<std::vector<Page>> cache_;
  std::map<int64_t, Truth> live_;
  std::map<int64_t, int> reached_;
  std::map<int, uint64_t> trails_;
  std::map<int64_t, uint64_t> states_;
  std::deque<Flight> flights_;
  int idle_ = 0;  // batches without the oldest request
};

TEST(Scheduler, ServesEveryRequestItsOwnKeysFromATinyCache) {
  int reuses = 0;
  int preemptions = 0;
  int endings = 0;
  int accepted = 0;
  int rejected = 0;
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed);
    simulation.run();
    reuses += simulation.reuses;
    preemptions += simulation.preemptions;
    endings += simulation.endings;
    accepted += simulation.accepted;
    rejected += simulation.rejected;
  }
  EXPECT_GT(endings, 5000);
  EXPECT_GT(reuses, 1000);
  EXPECT_GT(std::min(accepted, rejected), 5000);
  EXPECT_GT(preemptions, 1000);
}

}  // namespace
}  // namespace mxfour::engine
