#include "cpu/multiplier.h"

namespace mxfour::cpu {

Multiplier::Multiplier(const Slots& slots, int32_t* status, const Context& context)
    : kernels_(&kernels_named(context.kernels)), threads_(&context.threads) {
  for (int slot = 0; slot < slots.count(); ++slot) {
    const int expert = slots.expert(slot);
    if (slots.is_local(expert)) sorted_.push_back(slot);
    if (expert == Slots::kInvalid && status != nullptr) *status = 1;
  }
  std::stable_sort(sorted_.begin(), sorted_.end(),
                   [&](int a, int b) { return slots.expert(a) < slots.expert(b); });
  for (int row = 0; row < std::ssize(sorted_); ++row) {
    const int expert = slots.expert(sorted_[row]);
    if (runs_.empty() || runs_.back().expert != expert || runs_.back().rows == kRunRows) {
      runs_.push_back({expert, row, 0});
    }
    ++runs_.back().rows;
  }
}

std::span<const int> Multiplier::slots_of(int expert) const {
  const auto start_of = [&](int wanted) {
    const auto run = std::partition_point(runs_.begin(), runs_.end(),
                                          [&](const Run& r) { return r.expert < wanted; });
    return run == runs_.end() ? sorted_.end() : sorted_.begin() + run->first;
  };
  return {start_of(expert), start_of(expert + 1)};
}

}  // namespace mxfour::cpu
