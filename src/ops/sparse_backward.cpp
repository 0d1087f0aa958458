// The backward pass of DeepSeek-V4's attention, a slab at a time (core/sparse/gradient.h).
#include <algorithm>
#include <numeric>

#include "core/arena.h"
#include "mxfour/dense.h"
#include "ops/sparse_arguments.h"
#include "ops/views.h"

namespace mxfour {
namespace {

// More tokens waste more of their windows' products, and fewer leave a GPU idle.
constexpr int kSlabTokens = 128;
constexpr int64_t kSlabPairs = int64_t{1} << 25;  // of a head and a key

/// A slab's tensors, cut from the workspace.
struct SlabMemory {
  Tensor decoded;
  Tensor stacked;
  Tensor stacked_transposed;
  Tensor dots;
  Tensor products;
  Tensor weights;
  Tensor transposed;
  std::span<std::byte> scratch;

  SlabMemory(Arena& arena, const SparseSizes& sizes, sparse::Slab& slab) {
    const int64_t rows = int64_t{slab.tokens} * sizes.shape.heads;
    const int64_t size = sizes.shape.size;
    const auto take = [&]<class T>(T*& address, int64_t height, int64_t width) {
      address = arena.take<T>(height * width);
      return Tensor::dense(address, sizeof(T) == 2 ? DType::kBFloat16 : DType::kFloat32,
                           {height, width}, sizes.device);
    };
    Bf16* unnamed = nullptr;
    decoded = take(slab.decoded, slab.columns, size);
    stacked = take(slab.stacked, 2 * rows, size);
    stacked_transposed = take(unnamed, size, 2 * rows);
    dots = take(slab.dots, rows, 1);
    products = take(slab.products, 2 * rows, slab.columns);
    weights = take(slab.weights, 2 * rows, slab.columns);
    transposed = take(slab.transposed, size, slab.columns);
    scratch = arena.take_bytes(
        std::max({dense_workspace_bytes({as_one_matrix(decoded)}, 2 * rows, {}),
                  dense_backward_workspace_bytes({as_one_matrix(decoded)}, rows),
                  dense_backward_workspace_bytes({as_one_matrix(weights)}, size)}));
  }
};

std::vector<sparse::Slab> slabs_of(const SparseSizes& sizes, int ratio,
                                   std::span<const int> lengths) {
  if (sizes.pages == 0 || std::accumulate(lengths.begin(), lengths.end(), 0L) != sizes.tokens)
    fail(kSparse, "a backward pass needs a plan for texts of its lengths, without pages");
  const auto entries = [&](int end) { return ratio == 0 ? 0 : end / ratio; };
  std::vector<sparse::Slab> slabs;
  for (int text = 0; const int length : lengths) {
    for (int position = 0; position < length; position += slabs.back().tokens) {
      const int64_t keys = int64_t{sizes.shape.window} + kSlabTokens + entries(position);
      const auto fitting = static_cast<int>(kSlabPairs / (keys * sizes.shape.heads));
      sparse::Slab slab{};
      slab.first = text + position;
      slab.tokens = std::min(std::clamp(fitting, 1, kSlabTokens), length - position);
      slab.position = position;
      slab.windows = slab.tokens + std::min(position, sizes.shape.window - 1);
      slab.keys = slab.windows + entries(position + slab.tokens);
      slab.columns = round_up(slab.keys, sparse::Weigh::kColumns);
      slabs.push_back(slab);
    }
    text += length;
  }
  return slabs;
}

std::span<float> take_sums(Arena& arena, const SparseSizes& sizes, int ratio) {
  const int64_t slots = ratio == 0 ? 0 : sizes.tokens / ratio + 1;
  const std::span<std::byte> bytes =
      arena.take_bytes((sizes.tokens + slots) * sizes.shape.size * 4);
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / 4};
}

void differentiate(const Arguments& arguments, const sparse::Gradients& gradients,
                   sparse::Slab slab, Arena arena, Context context) {
  const SlabMemory memory(arena, gradients.p.sizes, slab);
  const sparse::SlabStep step{gradients, slab};
  const Device device = arguments.device();
  context.workspace = memory.scratch;
  const auto run = [&](const Tasks& tasks) { arguments.backend().run(tasks, device, context); };
  const auto multiply = [&](const Tensor& left, const Tensor& right, const Tensor& out) {
    dense_backward({as_one_matrix(right)}, in_one_group(left), in_one_group(out), false, context);
  };

  run(sparse::Gather{step});
  const Projection scores{{as_one_matrix(memory.decoded)}, in_one_group(memory.products)};
  dense_forward({&scores, 1}, in_one_group(memory.stacked), {.invariant = false}, context);
  run(sparse::Weigh{step});
  multiply(rows_of(memory.weights, 0, step.rows()), memory.decoded,
           Tensor::dense(gradients.queries + gradients.p.head_at(slab.first, 0), DType::kBFloat16,
                         {step.rows(), gradients.p.shape.size}, device));
  arguments.backend().transpose(transposing(memory.stacked, memory.stacked_transposed), device,
                                context);
  multiply(memory.stacked_transposed, memory.weights, memory.transposed);
  run(sparse::Collect{step});
}

}  // namespace

int64_t sparse_backward_workspace_bytes(const SparseSizes& sizes, int ratio,
                                        std::span<const int> lengths) {
  Arena first;
  take_sums(first, sizes, checked_layout(sizes.shape, ratio).ratio);
  int64_t most = 0;
  for (sparse::Slab slab : slabs_of(sizes, ratio, lengths)) {
    Arena arena = first;
    std::ignore = SlabMemory(arena, sizes, slab);
    most = std::max(most, arena.used());
  }
  return most;
}

void sparse_backward(const SparseAttention& layer, const SparseSizes& sizes, const SparseRows& rows,
                     std::span<const int> lengths, const SparseGradients& gradients,
                     const Context& context) {
  const Arguments arguments(kSparse, sizes.device);
  sparse::Gradients all{checked(arguments, layer, sizes, rows), {}, {}, {}, {}};
  const int64_t size = sizes.shape.size;
  const bool compresses = layer.ratio != 0;
  if (!rows.factors || !rows.log_totals || (compresses && !(rows.pooled && gradients.projected)))
    fail(kSparse, "a backward pass needs all that the forward pass can keep");
  all.queries = arguments.aligned<Bf16>("the queries' gradient", gradients.queries,
                                        DType::kBFloat16, {sizes.tokens, sizes.shape.heads, size});
  all.keys = arguments.rows<Bf16>("the keys' gradient", gradients.keys, DType::kBFloat16,
                                  {sizes.tokens, size});
  if (compresses) {
    all.projected =
        arguments.rows<Bf16>("the projections' gradient", *gradients.projected, DType::kBFloat16,
                             {sizes.tokens, 2 * size * all.p.halves()});
  }
  Context resolved =
      arguments.resolve(context, sparse_backward_workspace_bytes(sizes, layer.ratio, lengths));
  resolved.overlap = std::min(resolved.overlap, Overlap::kPrepare);  // keys serve as weights
  Arena arena(resolved.workspace.data());
  const std::span<float> sums = take_sums(arena, sizes, layer.ratio);
  all.sums = sums.data();
  arguments.backend().clear(sums, sizes.device, resolved);
  for (const sparse::Slab& slab : slabs_of(sizes, layer.ratio, lengths))
    differentiate(arguments, all, slab, arena, resolved);
  arguments.backend().run(sparse::Unprepare{all}, sizes.device, resolved);
}

}  // namespace mxfour
