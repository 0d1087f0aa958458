// A PEFT LoRA adapter, under the names and axes of the GGUF tensors that it applies to.
#pragma once

#include "convert/model.h"

namespace mxfour::convert {

constexpr auto kAdapterPrefix = "base_model.model.";

/// The update is `scale` times B A.
struct Lora {
  View a;  // F32 [rank, K] or [E, rank, K]
  View b;  // F32 [N, rank] or [E, N, rank]
  double scale;
};

struct Adapter {
  io::Path folder;
  float alpha;
  std::map<std::string, Lora> loras;
  std::map<std::string, View> wholes;  // that were saved with it, and replace the model's
  std::vector<io::Path> inputs;

  [[nodiscard]] bool changes(const std::string& name) const {
    return loras.contains(name) || wholes.contains(name);
  }
  [[nodiscard]] bool changes_tables() const {
    return changes("token_embd.weight") || changes("output.weight");
  }
};

bool is_adapter(const io::Path& folder);

/// The model that the adapter's config names, which must be on this machine.
io::Path base_of(const io::Path& folder);

/// Every tensor in it is checked against the model's config, and is used or refused. As a GGUF
/// needs, every scale is the adapter's one alpha over the rank, and any other scaling is in B.
Adapter read_adapter(const io::Path& folder, const Model& base);

/// For any model's tensors, with the factors as they are stored. `is_transposed` is as in Family.
/// With `only_experts`, the other tensors and the options are the caller's to check.
Adapter read_adapter(const io::Path& folder, const std::vector<Spec>& specs, bool is_transposed,
                     bool only_experts);

}  // namespace mxfour::convert
