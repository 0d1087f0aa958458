#include "engine/runner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arena.h"
#include "engine/choices.h"
#include "mxfour/dense.h"
#include "ops/arguments.h"

namespace mxfour::engine {
namespace {

constexpr std::string_view kWhere = "engine";
constexpr int64_t kMaxCacheTokens = int64_t{1} << 30;
constexpr size_t kMaxGraphs = 512;
constexpr int kMaxGuesses = 256;
constexpr int kMaxGraphedCheck = 32;  // rows. Larger batches with drafts seldom come round again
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
  std::span<std::byte> rest;

  Outputs(Arena& arena, const Model& model, const BatchSizes& sizes)
      : hidden(Tensor::dense(arena.take<Bf16>(sizes.outputs * model.hidden_size()),
                             DType::kBFloat16, {sizes.outputs, model.hidden_size()},
                             model.device())),
        logits(Tensor::dense(arena.take<float>(sizes.outputs * model.vocabulary()), DType::kFloat32,
                             {sizes.outputs, model.vocabulary()}, model.device())) {
    rest = arena.take_bytes(std::max(model.workspace_bytes(sizes),
                                     sample_workspace_bytes(sizes.outputs, model.vocabulary())));
  }
};

int64_t workspace_bytes(const Model& model, const BatchSizes& sizes) {
  Arena arena;
  std::ignore = Outputs(arena, model, sizes);
  return arena.used();
}

/// Without adapters, and but for the few long steps that several blocks share.
int64_t usual_workspace_bytes(const Model& model, const Limits& limits) {
  const int outputs = most_outputs(limits);
  const int tokens = std::max(limits.tokens, outputs);
  BatchSizes sizes{tokens, outputs, {{0, tokens, nullptr, 0}}};
  if (model.architecture().v4) {
    sizes.sparse.tokens = tokens;
    sizes.sparse.scored = limits.pages[kFull] * (kPageTokens / kFineRatio);
  }
  return workspace_bytes(model, sizes);
}

int64_t head_bytes(const Model& model, const EngineOptions& options) {
  const bool is_wanted = options.compresses_head && model.device().is_cuda();
  return is_wanted ? compressed_bytes(model.vocabulary(), model.hidden_size()) : 0;
}

bool is_all_single(std::span<const Piece> batch) {
  return std::ranges::all_of(batch, [](const Piece& p) { return p.count == 1 && p.outputs == 1; });
}

/// Several adapters share a batch in too many ways for a graph to come round again.
bool suits_a_graph(std::span<const Piece> batch, const BatchSizes& sizes) {
  const bool is_small_check =
      sizes.tokens <= kMaxGraphedCheck && std::ranges::all_of(batch, &Piece::is_step);
  return sizes.ranges.size() == 1 && (is_all_single(batch) || is_small_check);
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
  if (options.drafter && model.architecture().v4)
    fail(kWhere, "DeepSeek-V4 takes no drafter, since its compressors cannot take a token back");
  const int window = model.layers_of(kWindowed) == 0 ? 0 : model.architecture().window;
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
          options.drafter ? std::min(kMaxGuesses, kMaxDraftTokens * options.sequences) : 0};
}

EngineBytes Runner::bytes_of(const Model& model, const EngineOptions& options) {
  const Limits limits = limits_of(model, options);
  return {limits.pages[kFull] * model.page_bytes(kFull) +
              limits.pages[kWindowed] * model.page_bytes(kWindowed),
          usual_workspace_bytes(model, limits) + head_bytes(model, options)};
}

Runner::Runner(std::shared_ptr<const Model> model, EngineOptions options)
    : model_(std::move(model)),
      options_(std::move(options)),
      limits_(limits_of(*model_, options_)),
      runtime_(Arguments(kWhere, model_->device()).backend().runtime) {
  for (const LayerKind kind : {kFull, kWindowed})
    reserve(cache_[kind], limits_.pages[kind] * model_->page_bytes(kind));
  reserve(workspace_, usual_workspace_bytes(*model_, limits_));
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

/// The sampler's words follow the model's.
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
                         outputs});
    for (int position = start + count - outputs; position < start + count; ++position) {
      job->row = static_cast<int>(choices.size());
      choices.push_back(choice_at(*job, position, edits.emplace_back()));
    }
  }
  const bool pads = runs_ahead() && is_all_single(batch);
  BatchPlan plan =
      model_->plan(sequences, limits_.pages, pads ? graph_rows(static_cast<int>(batch.size())) : 0);
  const std::vector<int32_t> words =
      plan_sampling(choices, model_->vocabulary(), plan.sizes.outputs);
  plan.words.insert(plan.words.end(), words.begin(), words.end());
  return plan;
}

Runner::Flight Runner::launch(std::vector<Piece> batch, const Context& context) {
  const Device device = model_->device();
  if (is_head_stale_) compress_head(context);
  is_head_stale_ = false;
  const auto [sizes, words] = plan(batch);
  const auto bytes = static_cast<int64_t>(words.size() * sizeof(int32_t));
  turn_ ^= 1;
  const Step step{sizes, turn_,
                  static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(bytes, 4096)))};
  const int64_t room = std::max<int64_t>(step.word_bytes, 1 << 18);
  reserve(words_, room);
  reserve(staged_words_[turn_], room, true);
  if (std::exchange(stream_, context.stream) != context.stream) wait_();
  std::memcpy(staged_words_[turn_].memory.get(), words.data(), bytes);

  try {
    if (runs_ahead() && suits_a_graph(batch, sizes)) {
      replay(step, context);
    } else {
      reserve(workspace_, workspace_bytes(*model_, sizes));
      run(step, context);
    }
  } catch (...) {
    wait_ = runtime_->mark(device, context);
    throw;
  }
  wait_ = runtime_->mark(device, context);
  return {std::move(batch), wait_, static_cast<const Scored*>(results_[turn_].memory.get())};
}

void Runner::replay(const Step& step, const Context& context) {
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return graph.step == step && graph.kernels == context.kernels;
  });
  if (found != graphs_.end()) return found->replay(context);
  reserve(workspace_, workspace_bytes(*model_, step.sizes));
  if (graphs_.size() == kMaxGraphs) graphs_.erase(graphs_.begin());
  const auto work = [&](const Context& capturing) { run(step, capturing); };
  graphs_.push_back({step, context.kernels, runtime_->record(work, model_->device(), context)});
  graphs_.back().replay(context);
}

void Runner::run(const Step& step, Context context) const {
  const BatchSizes& sizes = step.sizes;
  const Model& model = *model_;
  const auto view = [&](const Buffer& buffer, DType type, std::initializer_list<int64_t> shape,
                        int64_t offset = 0) {
    return Tensor::dense(static_cast<char*>(buffer.memory.get()) + offset, type, shape,
                         model.device());
  };
  const auto cache = [&](LayerKind kind) {
    return view(cache_[kind], DType::kUInt8, {limits_.pages[kind] * model.page_bytes(kind)});
  };
  Arena arena(workspace_.memory.get());
  const Outputs outputs(arena, model, sizes);
  const Tensor drawn = view(drawn_, DType::kInt32, {sizes.outputs, kScoredARow, 2});
  context.workspace = outputs.rest;
  runtime_->copy_staged(words_.memory.get(), staged_words_[step.turn].memory.get(), step.word_bytes,
                        model.device(), context);
  // That copy waits for all earlier work, and nothing here writes weights.
  if (context.overlap != Overlap::kNone) context.overlap = Overlap::kRunAhead;
  model.forward(sizes,
                {view(words_, DType::kInt32, {sizes.words}),
                 {cache(kFull), cache(kWindowed)},
                 drawn,
                 outputs.hidden,
                 options_.outside},
                context);
  if (sizes.outputs == 0) return;
  model.logits(outputs.hidden, outputs.logits, context, compressed_head_);
  sample(outputs.logits, model.architecture().logit_scale,
         view(words_, DType::kInt32, {words_.bytes / 4 - sizes.words}, int64_t{4} * sizes.words),
         drawn, context);
  runtime_->copy_staged(results_[step.turn].memory.get(), drawn.data, sizes.outputs * kRowBytes,
                        model.device(), context);
}

}  // namespace mxfour::engine
