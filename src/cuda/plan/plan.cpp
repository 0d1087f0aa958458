#include "cuda/plan/plan.h"

#include <algorithm>

namespace mxfour::cuda {
namespace {

// Rows for each expert, on average, at which the next kernel was measured to take over.
constexpr int64_t kSm80FewFrom = 4;
constexpr int64_t kSomeFrom = 10;
constexpr int64_t kMidFrom = 54;
constexpr int64_t kManyFrom = 96;
constexpr int kSomeFromSlots = 192;  // whose items share out evenly, however few the rows

// Beyond this, or with few experts, reading an expert once for each of its rows costs too much.
constexpr int kMaxDirectTokens = 3;
constexpr int64_t kTinyWeights = 1 << 24;  // of down, for all slots: then the launches cost more

constexpr int kDriverSharedBytes = 1024;  // for each resident block
constexpr int kEnoughStages = 3;

Kernel choose_kernel(const Card& card, const Load& load, const ProductShape& product) {
  const int64_t rows = load.slots / load.experts;
  const bool fits_one_run = load.tokens <= kOctet * shape_of(Kernel::kSm90Few).octets;
  const bool are_few = rows < kSomeFrom && (!card.sm90 || load.slots < kSomeFromSlots);
  if (!product.backward && (fits_one_run || are_few)) {
    const bool needs_four_tiles = load.spans_128 && product.matrix.gated;
    if (card.sm90) return needs_four_tiles ? Kernel::kSm90Few : Kernel::kSm90Narrow;
    const bool is_narrow = !needs_four_tiles && (fits_one_run || rows < kSm80FewFrom);
    return is_narrow ? Kernel::kSm80Narrow : Kernel::kSm80Few;
  }
  if (!card.sm90) return Kernel::kSm80Many;
  if (!product.backward && rows < kMidFrom) return Kernel::kSm90Some;
  return load.spans_128 || rows < kManyFrom ? Kernel::kSm90Mid : Kernel::kSm90Many;
}

}  // namespace

bool goes_directly(const Load& load, const MatrixShape& down) {
  const bool is_tiny =
      load.tokens <= 2 * kOctet && load.slots * down.rows * down.columns <= kTinyWeights;
  const bool shares_little = load.tokens <= kMaxDirectTokens && 2 * load.slots <= load.experts;
  return load.slots <= kMaxDirectTopK * load.tokens &&
         (load.tokens == 1 || shares_little || is_tiny);
}

int64_t max_octets(int64_t slots, int experts) {
  return (slots + (kOctet - 1) * std::min<int64_t>(slots, experts)) / kOctet;
}

int run_octets(const Card& card, const Load& load) {
  return shape_of(choose_kernel(card, load, {})).octets;
}

int items_of_run(const Card& card, const Load& load, const ProductShape& product) {
  const tiles::Grid grid = tiles::grid_of(product.matrix);
  return static_cast<int>(ceil_div(product.backward ? grid.columns : grid.rows,
                                   shape_of(choose_kernel(card, load, product)).tiles()));
}

int64_t max_items(const Card& card, const Load& load, const ProductShape& product) {
  const int used = std::min(load.slots, load.experts);
  const int64_t runs = used + (load.slots - used) / (kOctet * run_octets(card, load));
  return runs * items_of_run(card, load, product);
}

Launch plan_product(const Card& card, const Load& load, const ProductShape& product) {
  const Kernel kernel = choose_kernel(card, load, product);
  const KernelShape shape = shape_of(kernel);
  const int64_t items = max_items(card, load, product);
  const int shared_bytes = card.shared_bytes + kDriverSharedBytes;
  const int overhead = shape.fixed_bytes() + kDriverSharedBytes;

  // Blocks start wherever the previous kernel leaves room. If there are only few of them, each
  // takes so much shared memory that they cannot crowd onto some SMs and leave the others idle.
  const int most =
      std::clamp(shared_bytes / (overhead + kEnoughStages * shape.stage_bytes), 1, shape.residents);
  const auto residents =
      static_cast<int>(std::min<int64_t>(most, ceil_div(items, card.multiprocessors)));
  const int stages =
      std::min(kMaxStages, (shared_bytes / residents - overhead) / shape.stage_bytes);
  return {.kernel = kernel,
          .blocks = static_cast<int>(std::min(items, int64_t{card.multiprocessors} * residents)),
          .stages = stages,
          .shared_bytes = shape.fixed_bytes() + stages * shape.stage_bytes};
}

}  // namespace mxfour::cuda
