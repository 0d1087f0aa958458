#include "cuda/plan/plan.h"

#include <algorithm>
#include <cstdlib>

namespace mxfour::cuda {
int knob(const char* name, int fallback) {  // TUNE
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : fallback;
}
namespace {

/// Whether nearly every expert's rows fit one short run, so that reading weights is all the cost.
bool has_few_rows(const Load& load) {
  if (knob("K_FEW", -1) >= 0) return knob("K_FEW", -1) != 0;
  return load.tokens <= 16 || load.slots <= 8 * load.experts;
}

Kernel choose_kernel(const Card& card, const Load& load, const ProductShape& product) {
  const bool few = has_few_rows(load) && !product.backward;
  if (!card.sm90) return few ? Kernel::kSm80Few : Kernel::kSm80Many;
  if (!few) return static_cast<Kernel>(knob("K_MANY", 2));
  const auto kernel = static_cast<Kernel>(knob("K_K", 0));
  return product.spans_128_outputs && shape_of(kernel).tiles() != 4 ? Kernel::kSm90Few : kernel;
}

}  // namespace

int64_t max_octets(int64_t slots, int experts) {
  return (slots + (kOctet - 1) * std::min<int64_t>(slots, experts)) / kOctet;
}

int run_octets(const Card& card, const Load& load) {
  return std::min(knob("K_OCTETS", 99), shape_of(choose_kernel(card, load, {})).octets);
}

Launch plan_product(const Card& card, const Load& load, const ProductShape& product) {
  const Kernel kernel = choose_kernel(card, load, product);
  const KernelShape shape = shape_of(kernel);
  const int residents = std::min(shape.residents, knob("K_RES", 9));
  // The driver takes 1 KiB for each further resident block.
  const int room = (card.shared_bytes + 1024) / residents - 1024 - fixed_shared_bytes(shape);
  const int stages = std::min(knob("K_STAGES", 4), room / shape.chunk_bytes(shape.octets));
  const int64_t max_runs = std::min<int64_t>(max_octets(load.slots, load.experts), std::min(load.slots, load.experts) + load.slots / (kOctet * run_octets(card, load)));
  const int64_t max_items = max_runs * ceil_div(product.out_tiles, shape.tiles());
  return {.kernel = kernel,
          .blocks = static_cast<int>(std::min<int64_t>(max_items, int64_t{card.multiprocessors} * std::min(residents, knob("K_GRID", 9)))),
          .stages = stages,
          .stage_bytes = room / stages / 128 * 128};
}

}  // namespace mxfour::cuda
