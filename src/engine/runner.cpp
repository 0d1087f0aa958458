#include "engine/runner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arena.h"
#include "engine/choices.h"
#include "model/buffers.h"
#include "ops/arguments.h"

namespace mxfour::engine {
namespace {

constexpr std::string_view kWhere = "engine";
constexpr int64_t kMaxCacheTokens = int64_t{1} << 30;
constexpr size_t kMaxGraphs = 512;
constexpr int kMaxGuesses = 256;
constexpr int kMaxTrails = 128;  // each takes two pages
constexpr int64_t kRowBytes = kScoredARow * sizeof(Scored);

/// The rows of the graph that serves so many sequences.
int graph_rows(int sequences) {
  return sequences <= 8 ? sequences : round_up(sequences, sequences <= 128 ? 8 : 16);
}

int most_outputs(const Limits& limits) { return graph_rows(limits.sequences + limits.guesses); }

/// What a step needs beside the model's own workspace, which the sampler's then replaces.
struct Outputs {
  Tensor hidden;
  Tensor logits;
  Tensor tapped;
  std::span<std::byte> rest;

  Outputs(Arena& arena, const Model& model, const BlockDrafter* drafter, const BatchSizes& sizes)
      : hidden(model::take(arena, model, DType::kBFloat16, sizes.outputs, model.hidden_size())),
        logits(model::take(arena, model, DType::kFloat32, sizes.outputs, model.vocabulary())),
        tapped(model::take(arena, model, DType::kBFloat16, sizes.tokens,
                           drafter == nullptr ? 0 : drafter->weights().context.weight.shape[1])),
        rest(arena.take_bytes(
            std::max({model.workspace_bytes(sizes),
                      sample_workspace_bytes(sizes.outputs, model.vocabulary()),
                      drafter == nullptr ? 0 : drafter->context_workspace_bytes(sizes.tokens)}))) {}
};

struct DraftOutputs {
  Tensor logits;
  Tensor guesses;
  std::span<std::byte> rest;

  DraftOutputs(Arena& arena, const Model& model, const BlockDrafter* drafter,
               const DraftSizes& sizes)
      : logits(model::take(arena, model, DType::kFloat32,
                           int64_t{drafter->guesses()} * sizes.anchors, model.vocabulary())),
        guesses(model::take(arena, model, DType::kInt32, logits.shape[0], 2)),
        rest(arena.take_bytes(drafter->workspace_bytes(sizes))) {}
};

template <class Sizes>
int64_t workspace_bytes(const Model& model, const EngineOptions& options, const Sizes& sizes) {
  using Layout = std::conditional_t<std::is_same_v<Sizes, BatchSizes>, Outputs, DraftOutputs>;
  Arena arena;
  std::ignore = Layout(arena, model, options.block_drafter.get(), sizes);
  return arena.used();
}

/// Without adapters, and but for the few long steps that several blocks share.
int64_t usual_workspace_bytes(const Model& model, const EngineOptions& options,
                              const Limits& limits) {
  const int outputs = most_outputs(limits);
  const int tokens = std::max(limits.tokens, outputs);
  BatchSizes sizes{tokens, outputs, {{0, tokens, nullptr, 0}}};
  if (model.architecture().v4) {
    sizes.sparse.tokens = tokens;
    sizes.sparse.scored = limits.pages[kFull] * (kPageTokens / kFineRatio);
  }
  const int64_t bytes = workspace_bytes(model, options, sizes);
  if (!options.block_drafter) return bytes;
  const int anchors = graph_rows(std::min(limits.sequences, kMaxAnchors));
  const int rows = anchors * options.block_drafter->weights().rows;
  const DraftSizes draft{{rows, rows, {{0, rows, nullptr, 0}}}, anchors};
  return std::max(bytes, workspace_bytes(model, options, draft));
}

int64_t block_cache_bytes(const EngineOptions& options, const Limits& limits) {
  const std::shared_ptr<const BlockDrafter>& drafter = options.block_drafter;
  return drafter ? limits.pages[drafter->kind()] * drafter->page_bytes() : 0;
}

int64_t context_words(const EngineOptions& options, const BatchSizes& sizes) {
  return options.block_drafter ? 2 * round_up(int64_t{sizes.tokens}, 4) : 0;
}

int64_t head_bytes(const Model& model, const EngineOptions& options) {
  const bool is_wanted = options.compresses_head && model.device().is_cuda();
  return is_wanted ? compressed_bytes(model.vocabulary(), model.hidden_size()) : 0;
}

bool is_all_steps(std::span<const Piece> batch) {
  return std::ranges::all_of(batch, &Piece::is_step);
}

}  // namespace

Limits limits_of(const Model& model, const EngineOptions& options) {
  if (options.cache_tokens < 1 || options.cache_tokens > kMaxCacheTokens)
    fail(kWhere, "cache_tokens must be from 1 to ", kMaxCacheTokens, ", got ",
         options.cache_tokens);
  if (options.sequences < 1 || options.sequences > 16384)
    fail(kWhere, "the number of sequences must be from 1 to 16384, got ", options.sequences);
  if (options.batch_tokens < 1 || options.batch_tokens > 1 << 20)
    fail(kWhere, "batch_tokens must be from 1 to ", 1 << 20, ", got ", options.batch_tokens);
  if (options.draft_tokens < 0 || options.draft_tokens > kMaxDraftTokens)
    fail(kWhere, "draft_tokens must be from 0 to ", kMaxDraftTokens, ", got ",
         options.draft_tokens);
  int window = model.layers_of(kWindowed) == 0 ? 0 : model.architecture().window;
  if (const std::shared_ptr<const BlockDrafter>& drafter = options.block_drafter) {
    if (options.drafter) fail(kWhere, "there can be only one drafter");
    drafter->check(model);
    if (drafter->kind() == kWindowed)
      window = std::max(window, drafter->layers().architecture().window);
  }
  const bool is_v4 = model.architecture().v4.has_value();
  const int guesses =
      std::min(is_v4 ? kMaxTrails : kMaxGuesses, kMaxDraftTokens * options.sequences);
  const int64_t pages = ceil_div(options.cache_tokens, kPageTokens);
  // Every sequence's window, one batch, and for the ends of prefixes an eighth of the cache's
  // pages, or of its bytes where a windowed page is the larger.
  const int64_t full_bytes = model.page_bytes(kFull);
  const int64_t larger =
      full_bytes == 0 ? 1 : std::max<int64_t>(1, model.page_bytes(kWindowed) / full_bytes);
  const int64_t windowed = (ceil_div(int64_t{window}, kPageTokens) + 2) * options.sequences +
                           ceil_div(options.batch_tokens, kPageTokens) + pages / 8 / larger;
  return {{static_cast<int>(pages), window == 0 ? 0 : static_cast<int>(std::min(pages, windowed))},
          window,
          options.batch_tokens,
          options.sequences,
          options.drafter || options.block_drafter ? guesses : 0,
          is_v4};
}

EngineBytes Runner::bytes_of(const Model& model, const EngineOptions& options) {
  const Limits limits = limits_of(model, options);
  return {limits.pages[kFull] * model.page_bytes(kFull) +
              limits.with_trails()[kWindowed] * model.page_bytes(kWindowed) +
              block_cache_bytes(options, limits),
          usual_workspace_bytes(model, options, limits) + head_bytes(model, options)};
}

Runner::Runner(std::shared_ptr<const Model> model, EngineOptions options)
    : model_(std::move(model)),
      options_(std::move(options)),
      limits_(limits_of(*model_, options_)),
      runtime_(Arguments(kWhere, model_->device()).backend().runtime) {
  for (const LayerKind kind : {kFull, kWindowed})
    reserve(cache_[kind], limits_.with_trails()[kind] * model_->page_bytes(kind));
  reserve(block_cache_, block_cache_bytes(options_, limits_));
  reserve(workspace_, usual_workspace_bytes(*model_, options_, limits_));
  reserve(head_, head_bytes(*model_, options_));
  reserve(drawn_, most_outputs(limits_) * kRowBytes);
  for (Buffer& results : results_) reserve(results, drawn_.bytes, true);
}

Runner::~Runner() {
  try {
    wait_();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed is not busy
  }
}

bool Runner::runs_ahead() const { return model_->device().is_cuda() && model_->has_all_experts(); }

void Runner::rebind(std::shared_ptr<const Model> model) {
  if (model->device() != model_->device() ||
      model->page_bytes(kFull) != model_->page_bytes(kFull) ||
      model->page_bytes(kWindowed) != model_->page_bytes(kWindowed) ||
      limits_of(*model, options_).window != limits_.window ||
      model->vocabulary() < model_->vocabulary()) {
    fail(kWhere, "the model has moved or changed its shape, so it needs a new engine");
  }
  wait_();
  if (model != model_) graphs_.clear();
  model_ = std::move(model);
  is_head_stale_ = true;
}

/// A head whose exponents vary too much is read as it is.
void Runner::compress_head(const Context& context) {
  const Tensor& head = model_->weights().head;
  const int64_t bytes = head_bytes(*model_, options_);
  if (bytes == 0) return;
  const int64_t count = head.shape[0] * head.shape[1];
  const auto values = std::make_unique_for_overwrite<uint16_t[]>(count);
  const auto packed = std::make_unique_for_overwrite<std::byte[]>(bytes);
  const auto copy = [&](void* to, const void* from, int64_t size) {
    runtime_->copy(to, from, size, head.device, context);
    runtime_->mark(head.device, context)();
  };
  copy(values.get(), head.data, count * element_bytes(DType::kBFloat16));
  graphs_.clear();
  compressed_head_.reset();
  if (!compress(Tensor::dense(values.get(), DType::kBFloat16, {head.shape[0], head.shape[1]}),
                Tensor::dense(packed.get(), DType::kUInt8, {bytes}), context.threads)) {
    return;
  }
  reserve(head_, bytes);
  copy(head_.memory.get(), packed.get(), bytes);
  compressed_head_ = Tensor::dense(head_.memory.get(), DType::kUInt8, {bytes}, head.device);
}

/// The graphs hold the old address, and the latest batch may still be using it.
void Runner::reserve(Buffer& buffer, int64_t bytes, bool is_staging) {
  if (bytes <= buffer.bytes) return;
  wait_();
  graphs_.clear();
  buffer = {};
  const Device device = model_->device();
  const auto allocate = is_staging ? runtime_->allocate_staging : runtime_->allocate;
  buffer = {options_.allocate && !is_staging ? options_.allocate(bytes) : allocate(bytes, device),
            bytes};
}

/// A block drafter's words follow the model's, and the sampler's come last.
BatchPlan Runner::plan(std::span<const Piece> batch) const {
  std::vector<Sequence> sequences;
  std::vector<Choice> choices;
  std::deque<std::vector<LogitEdit>> edits;
  std::deque<std::vector<int32_t>> inputs;
  for (const auto& [job, start, count, outputs] : batch) {
    std::vector<int32_t>& tokens = inputs.emplace_back(count, ~job->row);  // if it is on its way
    for (int i = 0; i < count && start < std::ssize(job->tokens); ++i)
      tokens[i] = job->token(start + i);
    sequences.push_back({tokens,
                         start,
                         {job->lease.pages[kFull], job->lease.pages[kWindowed]},
                         job->request.adapter.get(),
                         outputs,
                         job->checking > 0 ? Role::kDraft : Role::kText,
                         job->trail});
    for (int position = start + count - outputs; position < start + count; ++position) {
      job->row = static_cast<int>(choices.size());
      choices.push_back(choice_at(*job, position, edits.emplace_back()));
    }
  }
  const bool pads = runs_ahead() && is_all_steps(batch);
  BatchPlan plan = model_->plan(sequences, limits_.with_trails(),
                                pads ? graph_rows(static_cast<int>(choices.size())) : 0);
  const auto append = [&](const std::vector<int32_t>& words) {
    plan.words.insert(plan.words.end(), words.begin(), words.end());
  };
  if (const std::shared_ptr<const BlockDrafter>& drafter = options_.block_drafter)
    append(drafter->plan_context(sequences, limits_.pages[drafter->kind()], plan.sizes.tokens));
  append(plan_sampling(choices, model_->vocabulary(), plan.sizes.outputs));
  return plan;
}

Runner::Flight Runner::launch(std::vector<Piece> batch, const Context& context) {
  auto [sizes, words] = plan(batch);
  // Several adapters share a batch in too many ways for a graph to come round again.
  const bool in_a_graph = runs_ahead() && sizes.ranges.size() == 1 && is_all_steps(batch);
  turn_ ^= 1;
  start(stage(std::move(sizes), words, context), in_a_graph, context);
  return {std::move(batch), wait_, static_cast<const Scored*>(results_[turn_].memory.get())};
}

void Runner::draft(std::span<Job* const> jobs, const Context& context) {
  if (jobs.empty()) return;
  const BlockDrafter& drafter = *options_.block_drafter;
  std::vector<Anchor> anchors;
  std::deque<std::vector<LogitEdit>> edits;
  for (const Job* job : jobs) {
    anchors.push_back({job->tokens.back(), job->lease.pages[drafter.kind()],
                       choice_at(*job, job->computed, edits.emplace_back())});
  }
  const bool in_a_graph = model_->device().is_cuda();
  const auto [sizes, words] =
      drafter.plan(anchors, limits_.pages[drafter.kind()],
                   in_a_graph ? graph_rows(static_cast<int>(jobs.size())) : 0);
  start(stage(sizes, words, context), in_a_graph, context);
  wait_();
  for (const auto* own = static_cast<const Guess*>(results_[turn_].memory.get());
       Job * job : jobs) {
    std::vector<Guess> draft(drafter.guesses());
    for (int64_t place = 0; place < std::ssize(draft); ++place)
      draft[place] = own[place * sizes.anchors];
    job->expect(std::move(draft));
    ++own;
  }
}

Runner::Step Runner::stage(decltype(Step::sizes) sizes, std::span<const int32_t> words,
                           const Context& context) {
  if (is_head_stale_) compress_head(context);
  is_head_stale_ = false;
  const auto bytes =
      static_cast<int64_t>(std::bit_ceil(std::max<size_t>(words.size_bytes(), 4096)));
  const int64_t room = std::max<int64_t>(bytes, 1 << 18);
  reserve(words_, room);
  reserve(staged_words_[turn_], room, true);
  if (std::exchange(stream_, context.stream) != context.stream) wait_();
  std::memcpy(staged_words_[turn_].memory.get(), words.data(), words.size_bytes());
  return {std::move(sizes), turn_, bytes};
}

void Runner::start(const Step& step, bool in_a_graph, const Context& context) {
  try {
    if (in_a_graph) {
      replay(step, context);
    } else {
      make_room(step);
      run(step, context);
    }
  } catch (...) {
    wait_ = runtime_->mark(model_->device(), context);
    throw;
  }
  wait_ = runtime_->mark(model_->device(), context);
}

void Runner::replay(const Step& step, const Context& context) {
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return graph.step == step && graph.kernels == context.kernels;
  });
  if (found != graphs_.end()) return found->replay(context);
  make_room(step);
  if (graphs_.size() == kMaxGraphs) graphs_.erase(graphs_.begin());
  const auto work = [&](const Context& capturing) { run(step, capturing); };
  graphs_.push_back({step, context.kernels, runtime_->record(work, model_->device(), context)});
  graphs_.back().replay(context);
}

void Runner::make_room(const Step& step) {
  const auto bytes = [&](const auto& sizes) { return workspace_bytes(*model_, options_, sizes); };
  reserve(workspace_, std::visit(bytes, step.sizes));
}

Tensor Runner::view(const Buffer& buffer, DType type, int64_t count, int64_t first) const {
  return rows_of(Tensor::dense(buffer.memory.get(), type, {count}, model_->device()), first, count);
}

void Runner::run(const Step& step, Context context) const {
  runtime_->copy_staged(words_.memory.get(), staged_words_[step.turn].memory.get(), step.word_bytes,
                        model_->device(), context);
  // That copy waits for all earlier work, and nothing here writes weights.
  if (context.overlap != Overlap::kNone) context.overlap = Overlap::kRunAhead;
  std::visit([&](const auto& sizes) { run(sizes, results_[step.turn].memory.get(), context); },
             step.sizes);
}

void Runner::run(const BatchSizes& sizes, void* results, Context context) const {
  const Model& model = *model_;
  const BlockDrafter* drafter = options_.block_drafter.get();
  const auto bytes = [&](const Buffer& buffer) {
    return view(buffer, DType::kUInt8, buffer.bytes);
  };
  Arena arena(workspace_.memory.get());
  const Outputs outputs(arena, model, drafter, sizes);
  const Tensor drawn = reshaped(view(drawn_, DType::kInt32, 0), {sizes.outputs, kScoredARow, 2});
  const int64_t choices = sizes.words + context_words(options_, sizes);
  context.workspace = outputs.rest;
  model.forward(sizes,
                {view(words_, DType::kInt32, sizes.words),
                 {bytes(cache_[kFull]), bytes(cache_[kWindowed])},
                 drawn,
                 outputs.hidden,
                 options_.outside,
                 drafter == nullptr ? std::span<const int>() : drafter->weights().taps,
                 outputs.tapped},
                context);
  if (drafter != nullptr) {
    drafter->remember(outputs.tapped,
                      view(words_, DType::kInt32, choices - sizes.words, sizes.words),
                      bytes(block_cache_), context);
  }
  if (sizes.outputs == 0) return;
  model.logits(outputs.hidden, outputs.logits, context, compressed_head_);
  sample(outputs.logits, model.architecture().logit_scale,
         view(words_, DType::kInt32, words_.bytes / 4 - choices, choices), drawn, context);
  runtime_->copy_staged(results, drawn.data, sizes.outputs * kRowBytes, model.device(), context);
}

void Runner::run(const DraftSizes& sizes, void* results, Context context) const {
  const BlockDrafter& drafter = *options_.block_drafter;
  const bool shares_head = drafter.layers().weights().head.data == model_->weights().head.data;
  Arena arena(workspace_.memory.get());
  const DraftOutputs outputs(arena, *model_, &drafter, sizes);
  context.workspace = outputs.rest;
  drafter.draft(sizes,
                {view(words_, DType::kInt32, sizes.words),
                 view(block_cache_, DType::kUInt8, block_cache_.bytes), outputs.logits,
                 outputs.guesses, shares_head ? compressed_head_ : std::nullopt},
                context);
  runtime_->copy_staged(results, outputs.guesses.data, outputs.guesses.size() * 4, model_->device(),
                        context);
}

}  // namespace mxfour::engine
