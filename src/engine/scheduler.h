// Which tokens of which requests go into each batch. It knows no device.
//
// Running requests come first, oldest first, and then waiting ones, until the batch is full. When
// the pages run out, the newest gives up its own and waits at the head of the queue. So the oldest
// request always gets on.
#pragma once

#include <deque>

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
};

struct Limits {
  ByKind<int> pages;
  int window;
  int tokens;     // in a batch
  int sequences;  // that run at once, and outputs of a batch
};

class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), pages_(limits.pages, limits.window) {}

  int64_t submit(Request request);
  void end(int64_t id);
  [[nodiscard]] Job* find(int64_t id) const;
  [[nodiscard]] bool is_busy() const { return !jobs_.empty(); }
  [[nodiscard]] const PageTable& pages() const { return pages_; }

  /// The next batch, sorted by adapter. At most one earlier batch may be uncommitted.
  std::vector<Piece> plan();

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
  void publish(Job& job);
  void preempt_newest();
  Event record(Job& job, int position, std::span<const Scored> row);

  Limits limits_;
  PageTable pages_;
  std::map<int64_t, std::shared_ptr<Job>> jobs_;
  std::deque<std::shared_ptr<Job>> waiting_;
  std::vector<std::shared_ptr<Job>> running_;
  int64_t latest_ = 0;
};

}  // namespace mxfour::engine
