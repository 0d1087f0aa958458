#include <algorithm>
#include <atomic>

#include "model/layers.h"

namespace mxfour {
namespace {

constexpr std::string_view kWhere = "model";

int64_t new_adapter_id() {
  static std::atomic<int64_t> latest = 0;
  return ++latest;
}

}  // namespace

Adapter::Adapter(std::vector<LayerAdapter> layers, std::shared_ptr<const void> owner)
    : layers_(std::move(layers)), owner_(std::move(owner)), id_(new_adapter_id()) {}

int Model::layers_of(LayerKind kind) const {
  return static_cast<int>(std::ranges::count(architecture_.windowed, kind == kWindowed));
}

bool Model::has_all_experts() const {
  return std::ranges::all_of(weights_.layers,
                             [](const LayerWeights& layer) { return layer.experts || layer.mlp; });
}

int64_t Model::page_bytes(LayerKind kind, int end) const {
  const Architecture& a = architecture_;
  int64_t bytes = 0;
  for (int i = 0; i < std::min<int64_t>(end, std::ssize(a.windowed)); ++i) {
    if (a.v4) {
      const auto [full, windowed] = sparse_page_bytes(a.v4->attention, a.v4->ratios[i]);
      bytes += kind == kFull ? full : windowed;
    } else if (model::kind_of(a, i) == kind) {
      bytes += element_bytes(DType::kBFloat16) * 2 * a.kv_heads * kPageTokens * a.head_size;
    }
  }
  return bytes;
}

int64_t Model::workspace_bytes(const BatchSizes& sizes) const {
  Arena arena;
  std::ignore = model::Buffers(arena, *this, sizes);
  return arena.used();
}

void Model::forward(const BatchSizes& sizes, const Pass& pass, const Context& context) const {
  const Arguments arguments(kWhere, device());
  const auto* words = arguments.aligned<int32_t>("words", pass.words, DType::kInt32, {sizes.words});
  std::ignore = arguments.aligned<Bf16>("hidden", pass.hidden, DType::kBFloat16,
                                        {sizes.outputs, hidden_size()});
  if (!pass.outside && !has_all_experts()) fail(kWhere, "nothing runs the experts that it lacks");
  for (const LayerKind kind : {kFull, kWindowed}) {
    if (const int64_t bytes = sizes.pages[kind] * page_bytes(kind); bytes > 0)
      std::ignore = arguments.aligned<void>("cache", pass.cache[kind], DType::kUInt8, {bytes});
  }
  for (const int tap : pass.taps) {
    if (tap < 0 || tap > std::ssize(weights_.layers)) fail(kWhere, "there is no layer ", tap);
    std::ignore = arguments.aligned<Bf16>("tapped", pass.tapped, DType::kBFloat16,
                                          {sizes.tokens, std::ssize(pass.taps) * hidden_size()});
  }
  Arena arena(context.workspace.data());
  const model::Buffers buffers(arena, *this, sizes);
  Context inner = arguments.resolve(context, arena.used());
  inner.workspace = buffers.scratch;
  const auto array = [&](model::TokenWords which) {
    return words + first_word(which, sizes.tokens);
  };

  LookUpProblem embedding = model::look_up(weights_.embedding, array(model::kTokens),
                                           architecture_.embedding_scale, buffers.x);
  embedding.drawn = pass.drawn ? pass.drawn->as<Scored>() : nullptr;
  model::ask_for_turns(embedding, architecture_, array(model::kPositions), buffers.turns);
  arguments.backend().look_up(embedding, device(), inner);

  const bool wants_all = sizes.outputs == sizes.tokens;
  for (int i = 0; i < std::ssize(weights_.layers); ++i) {
    model::with_layer({*this, i, sizes, pass, buffers, inner}, [&](const auto& layer) {
      layer.forward(i > 0);
      if (i + 1 == std::ssize(weights_.layers))
        layer.finish(wants_all ? pass.hidden : buffers.normed);
    });
  }
  arguments.run(arguments.backend().look_up,
                model::look_up(buffers.normed, array(model::kWanted), 1, pass.hidden),
                wants_all ? 0 : sizes.outputs, inner);
}

void Model::logits(const Tensor& hidden, const Tensor& out, const Context& context,
                   const std::optional<Tensor>& compressed_head) const {
  const Arguments arguments(kWhere, device());
  std::ignore = arguments.dense("hidden", hidden, {DType::kBFloat16}, {kAny, hidden_size()});
  std::ignore = arguments.floats("logits", out, {hidden.shape[0], vocabulary()});
  const Projection head{{.values = as_one_matrix(weights_.head), .compressed = compressed_head},
                        in_one_group(out)};
  dense_forward({&head, 1}, in_one_group(hidden), {}, context);
}

}  // namespace mxfour
