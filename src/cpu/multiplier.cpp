#include "cpu/multiplier.h"

namespace mxfour::cpu {
namespace {

const Kernels* kernels_named(const std::string& name) {
  const auto& supported = supported_kernels();
  return *std::find_if(supported.begin(), supported.end(),
                       [&](const Kernels* k) { return name == k->name; });
}

}  // namespace

Multiplier::Multiplier(const Slots& slots, int32_t* status, const Context& context)
    : kernels_(kernels_named(context.kernels)), threads_(&context.threads) {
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

}  // namespace mxfour::cpu
