// Which tokens of which requests go into each batch. It knows no device.
//
// Running requests come first, oldest first, and then waiting ones, until the batch is full. When
// the pages run out, the newest gives up its own and waits at the head of the queue. So the oldest
// request always gets on. In a batch of single steps, the rows and pages that are left may go to
// drafts.
#pragma once

#include <deque>

#include "engine/drafts.h"
#include "engine/pages.h"
#include "mxfour/engine.h"

namespace mxfour::engine {

struct Job {
  int64_t id = 0;
  Request request;
  std::vector<int32_t> tokens;  // the prompt, and the new ones that have come back
  int pending = 0;              // drawn by batches that have not
  int row = 0;                  // of the latest draw, in its batch
  int computed = 0;             // positions that are in the cache, or will be
  int scored = 0;               // positions before the first whose logits have yet to be asked for
  int reported = 0;             // the same for those that have come back
  int cached = -1;              // at its first admission
  bool is_over = false;
  Lease lease;

  std::vector<Guess> guesses;  // at what follows `tokens`
  int checking = 0;            // how many of them are in a batch that has yet to come back
  int place = 0;               // of the first, in its draft
  int drafted = 0;
  int accepted = 0;

  Trail trail;             // of its latest piece
  int32_t kept = kNoPage;  // the page of that from which the next piece resumes

  /// Past `tokens`, it is a guess.
  [[nodiscard]] int32_t token(int position) const {
    return position < std::ssize(tokens) ? tokens[position]
                                         : guesses[position - tokens.size()].token;
  }

  void expect(std::vector<Guess> draft) {
    guesses = std::move(draft);
    place = 0;
  }

  [[nodiscard]] int prompt() const { return static_cast<int>(request.prompt.size()); }
  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()) + pending; }
  [[nodiscard]] int64_t adapter() const { return request.adapter ? request.adapter->id() : 0; }
};

/// A job's share of a batch. Each of its last `outputs` positions scores the prompt or draws.
struct Piece {
  std::shared_ptr<Job> job;
  int start;
  int count;
  int outputs;

  [[nodiscard]] bool draws() const { return outputs > 0 && start + count >= job->prompt(); }

  /// Whether it is one token that draws, perhaps with a draft.
  [[nodiscard]] bool is_step() const { return count == 1 + job->checking && outputs == count; }
};

struct Limits {
  ByKind<int> pages;
  int window;
  int tokens;       // in a batch
  int sequences;    // that run at once, and outputs of a batch
  int guesses = 0;  // in a batch, beside its tokens and outputs

  /// Whether drafts leave trails. Two batches' take turns in pages after the windowed ones.
  bool has_trails = false;

  [[nodiscard]] ByKind<int> with_trails() const {
    return {pages[kFull], pages[kWindowed] + (has_trails ? 2 * guesses : 0)};
  }
};

class Scheduler {
 public:
  explicit Scheduler(const Limits& limits, DraftSettings drafts = {})
      : limits_(limits), pages_(limits.pages, limits.window), drafts_(std::move(drafts)) {}

  int64_t submit(Request request);
  void end(int64_t id);
  [[nodiscard]] Job* find(int64_t id) const;
  [[nodiscard]] bool is_busy() const { return !jobs_.empty(); }
  [[nodiscard]] const PageTable& pages() const { return pages_; }

  [[nodiscard]] EngineLoad load() const;

  /// The next batch, sorted by adapter. At most one earlier batch may be uncommitted, and none for
  /// which awaits_drafts() holds.
  std::vector<Piece> plan();

  /// Whether the batch checks drafts, or its results are likely to bring some worth checking.
  [[nodiscard]] bool awaits_drafts(std::span<const Piece> batch) const;

  /// With no batch uncommitted: the jobs that are to get a block's guesses, with pages for it.
  std::vector<Job*> anchors();

  /// Whether the caller has no mask to give before the next batch.
  [[nodiscard]] bool is_unmasked() const;

  /// Takes a batch's results, which have `stride` entries for each output.
  std::vector<Event> commit(std::span<const Piece> batch, const Scored* results, int stride);

  /// Forgets the prefixes, and puts the running jobs back. Uncommitted batches are void.
  void restart();

 private:
  struct Budget {
    int tokens;
    int outputs;
  };

  [[nodiscard]] static int reach(const Job& job, const Budget& budget);
  void take(const std::shared_ptr<Job>& job, int end, Budget& budget, std::vector<Piece>& batch);
  bool plan_running(Budget& budget, std::vector<Piece>& batch);
  [[nodiscard]] std::vector<int> lengths_for(std::span<const Piece> batch) const;
  [[nodiscard]] bool wants_blocks() const;
  void add_drafts(std::span<Piece> batch);
  void publish(Job& job);
  void preempt_newest();
  Event record(Job& job, int position, std::span<const Scored> row);
  void judge_guess(Job& job, int32_t token);

  Limits limits_;
  PageTable pages_;
  Drafts drafts_;
  int trail_turn_ = 0;
  bool is_full_ = false;  // whether the latest batch left a job waiting
  std::map<int64_t, std::shared_ptr<Job>> jobs_;
  std::deque<std::shared_ptr<Job>> waiting_;
  std::vector<std::shared_ptr<Job>> running_;
  int64_t latest_ = 0;
};

}  // namespace mxfour::engine
