// Runs batches on the model's device. It owns the cache, the buffers and the graphs.
#pragma once

#include <variant>

#include "core/runtime.h"
#include "engine/scheduler.h"

namespace mxfour::engine {

Limits limits_of(const Model& model, const EngineOptions& options);

class Runner {
 public:
  /// A batch on its way. Two can be, and a third takes the place of the first.
  struct Flight {
    std::vector<Piece> batch;
    std::function<void()> wait;
    const Scored* results;  // kScoredARow for each output, after the wait
  };

  Runner(std::shared_ptr<const Model> model, EngineOptions options);
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] static EngineBytes bytes_of(const Model& model, const EngineOptions& options);

  /// Whether launch() returns before its batch has run.
  [[nodiscard]] bool runs_ahead() const;

  Flight launch(std::vector<Piece> batch, const Context& context);

  /// Gives each job a block's guesses. No batch may be on its way.
  void draft(std::span<Job* const> jobs, const Context& context);

  void rebind(std::shared_ptr<const Model> model);

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    int64_t bytes = 0;
  };

  /// All that the launches of a batch or of a draft depend on.
  struct Step {
    std::variant<BatchSizes, DraftSizes> sizes;
    int turn;            // which staging buffers it uses
    int64_t word_bytes;  // how much of them it fetches
    bool operator==(const Step&) const = default;
  };

  struct Graph {
    Step step;
    std::string kernels;
    Work replay;
  };

  [[nodiscard]] BatchPlan plan(std::span<const Piece> batch) const;
  void reserve(Buffer& buffer, int64_t bytes, bool is_staging = false);
  void compress_head(const Context& context);
  Step stage(decltype(Step::sizes) sizes, std::span<const int32_t> words, const Context& context);
  void start(const Step& step, bool in_a_graph, const Context& context);
  void replay(const Step& step, const Context& context);
  void make_room(const Step& step);
  void run(const Step& step, Context context) const;
  void run(const BatchSizes& sizes, void* results, Context context) const;
  void run(const DraftSizes& sizes, void* results, Context context) const;
  [[nodiscard]] Tensor view(const Buffer& buffer, DType type, int64_t count,
                            int64_t first = 0) const;

  std::shared_ptr<const Model> model_;
  EngineOptions options_;
  Limits limits_;
  const Runtime* runtime_;
  ByKind<Buffer> cache_;
  Buffer block_cache_;
  Buffer workspace_;
  Buffer head_;
  std::optional<Tensor> compressed_head_;  // in head_
  bool is_head_stale_ = true;
  Buffer words_;
  Buffer drawn_;
  std::array<Buffer, 2> staged_words_;
  std::array<Buffer, 2> results_;
  int turn_ = 0;
  std::vector<Graph> graphs_;
  void* stream_ = nullptr;
  std::function<void()> wait_ = [] {};  // for the latest batch
};

}  // namespace mxfour::engine
