#include "convert/adapter.h"

#include <algorithm>

#include "convert/adapter_settings.h"
#include "convert/arrange.h"
#include "convert/factors.h"
#include "core/fail.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

io::Tensors tensors_of(const io::Path& folder, bool only_experts) {
  if (!exists(folder / kAdapterWeights))
    fail(folder.native(), "has no ", kAdapterWeights, "; pickled adapters are never read");
  io::Tensors tensors = io::read_safetensors(folder / kAdapterWeights);
  std::erase_if(tensors, [&](const auto& entry) {
    return only_experts && entry.first.find(".experts.") == std::string::npos;
  });
  return tensors;
}

const io::Path& checked(const io::Path& folder) {
  if (!is_adapter(folder)) fail(folder.native(), "is not a folder with ", kAdapterSettings);
  return folder;
}

/// What experts that are linear layers of their own are called, with '#' for their number.
struct SingleName {
  const char* name;
  Part part;
  bool is_fused = false;
};

constexpr SingleName kSingleNames[] = {{"#.gate_proj", Part::kGate},
                                       {"#.up_proj", Part::kUp},
                                       {"#.down_proj", Part::kWhole},
                                       {"#.w1", Part::kGate},
                                       {"#.w3", Part::kUp},
                                       {"#.w2", Part::kWhole},
                                       {"#.gate_up_proj", Part::kGate, true},
                                       {"#.gate_up_proj", Part::kUp, true},
                                       {"gate_up_projs.#", Part::kGate, true},
                                       {"gate_up_projs.#", Part::kUp, true},
                                       {"down_projs.#", Part::kWhole}};

class Reader {
 public:
  Reader(const io::Path& folder, bool is_transposed, bool has_one_alpha, bool only_experts)
      : settings_(checked(folder)),
        inventory_(folder / kAdapterWeights, tensors_of(folder, only_experts)),
        has_one_alpha_(has_one_alpha),
        is_transposed_(is_transposed),
        is_swapped_(settings_.swaps_experts(is_transposed)) {
    if (!only_experts) settings_.check_options();
  }

  Adapter read(const io::Path& folder, const std::vector<Spec>& specs) {
    Adapter adapter{
        folder, settings_.alpha(), {}, {}, {folder / kAdapterSettings, folder / kAdapterWeights}};
    for (const Spec& spec : specs) {
      if (spec.parameter.empty()) continue;
      const size_t dot = spec.parameter.rfind('.');
      const std::string module = spec.parameter.substr(0, dot);
      std::optional<Lora> lora;
      if (spec.role == Role::kExperts && spec.shape.size() == 3) {
        lora = on_experts(spec, module);
        if (!lora) lora = on_each_expert(spec, module);
      } else if (spec.parameter.ends_with(".weight") && spec.shape.size() == 2) {
        lora = on_matrix(spec, module);
      }
      if (lora) adapter.loras.emplace(spec.name, *lora);
      for (const char* nesting : {"", ".base_layer"}) {
        const std::string name = kAdapterPrefix + module + nesting + spec.parameter.substr(dot);
        if (spec.role != Role::kExperts && spec.part == Part::kWhole && inventory_.has(name))
          adapter.wholes.emplace(spec.name, inventory_.values(name, spec.shape));
      }
    }
    inventory_.check_used(
        "is neither a LoRA factor nor a saved weight that can apply to this model");
    if (inventory_.all().empty()) fail((folder / kAdapterWeights).native(), "has no tensors");
    return adapter;
  }

 private:
  /// The factors as PEFT stores them: A [E rank, K] is expert-major, and B [N, rank E] rank-major.
  struct Stored {
    View a;
    View b;
    int64_t rank;
  };

  /// What goes into B, and the scale that is left.
  [[nodiscard]] std::pair<float, double> scaling(const std::string& target, int64_t rank) const {
    const double own = settings_.scale(target, rank);
    const double left = has_one_alpha_ ? settings_.alpha() / static_cast<double>(rank) : own;
    return {static_cast<float>(own / left), left};
  }

  Stored take(const std::string& a, const std::string& b, int64_t experts, int64_t outputs,
              int64_t inputs) {
    const io::Stored& first = inventory_.take(a);
    const int64_t rank = std::max<int64_t>(1, first.shape.empty() ? 0 : first.shape[0] / experts);
    return {inventory_.values(a, {experts * rank, inputs}),
            inventory_.values(b, {outputs, rank * experts}), rank};
  }

  std::optional<Lora> on_matrix(const Spec& spec, const std::string& module) {
    const auto [outputs, inputs] = std::pair(spec.shape[0], spec.shape[1]);
    const bool is_table = spec.name == "token_embd.weight";
    const std::string stem = kAdapterPrefix + module + (is_table ? ".lora_embedding_" : ".lora_");
    const std::string suffix = is_table ? "" : ".weight";
    if (!inventory_.has(stem + "A" + suffix)) return std::nullopt;
    const auto [a, b, rank] = take(stem + "A" + suffix, stem + "B" + suffix, 1,
                                   is_table ? inputs : outputs, is_table ? outputs : inputs);
    // A router is adapted as a parameter, and so known by the parameter's name.
    const bool is_router = spec.name.ends_with("ffn_gate_inp.weight");
    const auto [fold, scale] = scaling(is_router ? spec.parameter : module, rank);
    if (is_table) {  // whose update is the transpose of B A
      return Lora{factors_.view(b, {rank, inputs}, {0, 1, rank}),
                  factors_.view(a, {outputs, rank}, {0, 1, outputs}, 0, fold), scale};
    }
    return Lora{factors_.view(a, {rank, inputs}, {0, inputs, 1}),
                factors_.view(b, {outputs, rank}, {0, rank, 1}, 0, fold), scale};
  }

  std::optional<Lora> on_experts(const Spec& spec, const std::string& module) {
    const int64_t experts = spec.shape[0];
    const int64_t own = spec.shape[1];
    const int64_t outputs = spec.part == Part::kWhole ? own : 2 * own;
    const int64_t inputs = spec.shape[2];
    const auto [rows, columns] =
        is_swapped_ ? std::pair(inputs, outputs) : std::pair(outputs, inputs);

    // The keys do not name the parameter. With two, gate_up's are nested; alone, its shapes tell.
    std::string stem = kAdapterPrefix + module;
    const bool has_both = inventory_.has(stem + ".base_layer.lora_A.weight");
    if (has_both && spec.part != Part::kWhole) stem += ".base_layer";
    const std::string a_name = stem + ".lora_A.weight";
    const std::string b_name = stem + ".lora_B.weight";
    if (!has_both && !(has_side(a_name, 1, columns) && has_side(b_name, 0, rows)))
      return std::nullopt;
    const auto [a, b, rank] = take(a_name, b_name, experts, rows, columns);

    // Steps from one expert, rank, and input or output to the next.
    struct Steps {
      int64_t expert, rank, side;
    };
    const Steps in_a{rank * columns, columns, 1};
    const Steps in_b{1, experts, rank * experts};
    const auto [of_inputs, of_outputs] =
        is_swapped_ ? std::pair(in_b, in_a) : std::pair(in_a, in_b);
    const auto [first, step] = rows_of(spec);
    const auto [fold, scale] = scaling(spec.parameter, rank);
    return Lora{factors_.view(is_swapped_ ? b : a, {experts, rank, inputs},
                              {of_inputs.expert, of_inputs.rank, of_inputs.side}),
                factors_.view(is_swapped_ ? a : b, {experts, own, rank},
                              {of_outputs.expert, of_outputs.side * step, of_outputs.rank},
                              first * of_outputs.side, fold),
                scale};
  }

  /// A pair of factors for each expert. Any may be missing, or of a lower rank than the others.
  std::optional<Lora> on_each_expert(const Spec& spec, const std::string& module) {
    const auto [experts, own, inputs] = std::tuple(spec.shape[0], spec.shape[1], spec.shape[2]);
    struct Found {
      Stored stored;
      double scale;
      bool is_fused;
    };
    std::map<int64_t, Found> found;
    int64_t rank = 0;
    std::string mixtrals = module;
    if (mixtrals.ends_with("mlp.experts"))
      mixtrals.replace(mixtrals.rfind("mlp"), 3, "block_sparse_moe");
    for (const std::string& owner : {module, mixtrals}) {
      for (const auto& [name, part, is_fused] : kSingleNames) {
        for (int64_t expert = 0; part == spec.part && expert < experts; ++expert) {
          const std::string target = numbered(owner + "." + name, expert);
          const std::string stem = kAdapterPrefix + target;
          if (found.contains(expert) || !inventory_.has(stem + ".lora_A.weight")) continue;
          const Stored stored = take(stem + ".lora_A.weight", stem + ".lora_B.weight", 1,
                                     is_fused ? 2 * own : own, inputs);
          found.emplace(expert, Found{stored, settings_.scale(target, stored.rank), is_fused});
          rank = std::max(rank, stored.rank);
        }
      }
    }
    if (found.empty()) return std::nullopt;

    const Found& first = found.begin()->second;
    const double left =
        has_one_alpha_ ? settings_.alpha() / static_cast<double>(rank) : first.scale;
    std::vector<View> as(experts, zeros(first.stored.a.label, {rank, inputs}));
    std::vector<View> bs(experts, zeros(first.stored.b.label, {own, rank}));
    for (const auto& [expert, each] : found) {
      const auto& [a, b, own_rank] = each.stored;
      const auto [first_row, row_step] =
          each.is_fused ? rows_of(spec) : std::pair<int64_t, int64_t>(0, 1);
      as[expert] = padded(factors_.view(a, {own_rank, inputs}, {0, inputs, 1}), {rank, inputs});
      bs[expert] =
          padded(factors_.view(b, {own, own_rank}, {0, row_step * own_rank, 1},
                               first_row * own_rank, static_cast<float>(each.scale / left)),
                 {own, rank});
    }
    return Lora{stacked(std::move(as)), stacked(std::move(bs)), left};
  }

  /// The first of a part's outputs within its parameter, and the step to the next.
  [[nodiscard]] std::pair<int64_t, int64_t> rows_of(const Spec& spec) const {
    const bool alternates = is_transposed_ && spec.part != Part::kWhole;
    const int64_t up_row = alternates ? 1 : spec.shape[1];
    return {spec.part == Part::kUp ? up_row : 0, alternates ? 2 : 1};
  }

  [[nodiscard]] bool has_side(const std::string& name, size_t axis, int64_t size) const {
    const auto found = inventory_.all().find(name);
    return found != inventory_.all().end() && found->second.shape.size() == 2 &&
           found->second.shape[axis] == size;
  }

  AdapterSettings settings_;
  Inventory inventory_;
  bool has_one_alpha_;
  bool is_transposed_;
  bool is_swapped_;
  Factors factors_;
};

}  // namespace

bool is_adapter(const io::Path& folder) { return exists(folder / kAdapterSettings); }

io::Path base_of(const io::Path& folder) {
  const io::Json base = AdapterSettings(checked(folder)).base();
  if (!base.is_string() || !std::filesystem::exists(base.get<std::string>())) {
    fail((folder / kAdapterSettings).native(), "its model is ", io::brief(base),
         ", which is not on this machine; name its folder or GGUF with --base, or to merge as "
         "MODEL");
  }
  return base.get<std::string>();
}

Adapter read_adapter(const io::Path& folder, const Model& base) {
  return Reader(folder, base.family->is_transposed, true, false)
      .read(folder, base.family->describe(*base.config));
}

Adapter read_adapter(const io::Path& folder, const std::vector<Spec>& specs, bool is_transposed,
                     bool only_experts) {
  return Reader(folder, is_transposed, false, only_experts).read(folder, specs);
}

}  // namespace mxfour::convert
