// An adapter as vLLM or SGLang loads it. Both know one rank and one scale, so every update is
// padded to the largest rank and has its scale folded into B.
#include <algorithm>

#include "convert/adapter_settings.h"
#include "convert/retype.h"
#include "convert/targets.h"
#include "core/fail.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

constexpr int64_t kVllmRanks[] = {16, 32, 64, 128, 256, 320, 512};  // for --max-lora-rank

/// F32, of which fill(row, values) writes what is not zero.
View by_rows(const io::Shape& shape, const std::function<void(int64_t, float*)>& fill) {
  const auto read = [fill, columns = shape.back()](Window window, uint8_t* out) {
    for (int64_t row = 0; row < window.rows; ++row) {
      std::vector<float> values(columns);
      fill(window.row + row, values.data());
      memcpy(out + io::kF32.bytes_of(row * window.columns), &values[window.column],
             io::kF32.bytes_of(window.columns));
    }
  };
  return {"the adapter", shape, io::kF32, read};
}

/// The update of one of transformers' parameters, of which gate and up are two parts.
struct Update {
  struct Own {
    Lora lora;
    Part part;
    int64_t first_rank;
  };

  int64_t experts = 1;
  int64_t outputs = 0;  // of one part
  int64_t inputs = 0;
  int parts = 0;
  std::vector<Own> owns;

  void add(const Spec& spec, const Lora* lora) {
    experts = spec.shape.size() == 3 ? spec.shape[0] : 1;
    outputs = spec.shape.end()[-2];
    inputs = spec.shape.back();
    ++parts;
    if (lora == nullptr) return;
    const bool shares_a = !owns.empty() && owns[0].lora.a.label == lora->a.label;
    owns.push_back({*lora, spec.part, shares_a ? 0 : rank()});
  }

  [[nodiscard]] int64_t rank() const {
    return owns.empty() ? 0 : owns.back().first_rank + owns.back().lora.b.columns();
  }

  void a_row(int64_t expert, int64_t row, float* out) const {
    for (const auto& [lora, part, first] : owns) {
      if (row < first || row >= first + lora.b.columns()) continue;
      std::copy_n(decode(lora.a, {expert * lora.b.columns() + row - first, 1, 0, inputs}).get(),
                  inputs, out);
    }
  }

  /// `step` lies between two of its values.
  void b_row(int64_t expert, bool is_up, int64_t row, float* out, int64_t step) const {
    for (const auto& [lora, part, first] : owns) {
      if (is_up != (part == Part::kUp)) continue;
      const Buffer<float> values = decode(lora.b, {expert * outputs + row, 1, 0, lora.b.columns()});
      for (int64_t r = 0; r < lora.b.columns(); ++r)
        out[(first + r) * step] = static_cast<float>(lora.scale * values[r]);
    }
  }

  /// As PEFT stores them: A expert-major, B rank-major, and gate and up alternating.
  [[nodiscard]] std::pair<View, View> flat(int64_t padded) const {
    return {by_rows({experts * padded, inputs},
                    [*this, padded](int64_t row, float* out) {
                      a_row(row / padded, row % padded, out);
                    }),
            by_rows({parts * outputs, padded * experts}, [*this](int64_t row, float* out) {
              for (int64_t e = 0; e < experts; ++e)
                b_row(e, row % parts == 1, row / parts, out + e, experts);
            })};
  }

  /// A matrix for each expert, with gate's rows before up's.
  [[nodiscard]] std::pair<View, View> stacked(int64_t padded) const {
    View a = flat(padded).first;
    a.shape = {experts, padded, inputs};
    return {a, by_rows({experts, parts * outputs, padded}, [*this](int64_t row, float* out) {
              b_row(row / outputs / parts, row / outputs % parts == 1, row % outputs, out, 1);
            })};
  }
};

/// By parameter. The servers join q, k and v, and gate_up and down, so a kind is there whole or
/// not at all.
std::map<std::string, Update> updates_of(const Adapter& adapter, const Model& base,
                                         std::string_view server) {
  const std::vector<Spec> specs = base.family->describe(*base.config);
  std::map<std::string, Update> updates;
  std::set<bool> kinds;  // whether on the experts
  for (const Spec& spec : specs) {
    const auto found = adapter.loras.find(spec.name);
    const bool is_experts = spec.role == Role::kExperts;
    if (is_experts ||
        (spec.role == Role::kDense && spec.name.find(".attn_") != std::string::npos)) {
      updates[spec.parameter].add(spec, found == adapter.loras.end() ? nullptr : &found->second);
      if (found != adapter.loras.end()) kinds.insert(is_experts);
    } else if (found != adapter.loras.end()) {
      fail(adapter.folder.native(), "adapts ", spec.parameter, ", which ", server,
           " cannot; merge it instead");
    }
  }
  std::erase_if(updates, [&](const auto& entry) {
    return !kinds.contains(!entry.first.ends_with(".weight"));
  });
  return updates;
}

void check_vllms_rank(const Adapter& adapter, int64_t rank, const Reporter& reporter) {
  const auto* room = std::ranges::lower_bound(kVllmRanks, rank);
  if (room == std::end(kVllmRanks))
    fail(adapter.folder.native(), "needs a rank of ", rank, ", and vLLM's most is 512");
  if (room != kVllmRanks) reporter.warn("start vLLM with --max-lora-rank " + std::to_string(*room));
}

}  // namespace

Plan plan_for_server(const Adapter& adapter, const Model& base, const io::Path& folder,
                     const Options& options, const Reporter& reporter) {
  const bool is_vllm = options.server == Server::kVllm;
  const std::string_view server = is_vllm ? "vLLM" : "SGLang";
  if (base.family != &kGptOss)
    fail(adapter.folder.native(), "is not for gpt-oss, whose adapters alone are rewritten for ",
         server, "; merge it instead");
  if (options.type == io::kQ8) fail("--outtype", server, " reads bf16, f16 and f32");
  const std::map<std::string, Update> updates = updates_of(adapter, base, server);
  int64_t rank = 0;
  for (const auto& [name, update] : updates) rank = std::max(rank, update.rank());
  if (is_vllm) check_vllms_rank(adapter, rank, reporter);

  const bool is_packed = base.keys || !(*base.config)["quantization_config"].is_null();
  Output weights{folder / kAdapterWeights, ""};
  std::set<std::string> modules;
  std::set<std::string> parameters;
  for (const auto& [name, update] : updates) {
    const bool is_experts = !name.ends_with(".weight");
    if (is_experts && !is_vllm && is_packed && options.experts != ExpertStorage::kUnpacked) {
      fail(adapter.folder.native(),
           "adapts MXFP4 experts, which SGLang cannot; merge it, or give --experts bf16 and serve "
           "a BF16 model");
    }
    const bool is_stacked = is_experts && !is_vllm;
    std::string module = is_stacked ? name : name.substr(0, name.rfind('.'));
    if (is_experts && is_vllm) {
      parameters.insert(name.substr(name.find("mlp.")));
      if (update.parts == 2) module += ".base_layer";
    } else {
      modules.insert(module.substr(module.rfind('.') + 1));
    }
    const auto [a, b] = is_stacked ? update.stacked(rank) : update.flat(rank);
    for (const auto& [side, view] :
         {std::pair(".lora_A.weight", a), std::pair(".lora_B.weight", b)}) {
      const View typed = converted(view, options.type.value_or(io::kF32));
      weights.placements.push_back(
          {typed, {kAdapterPrefix + module + side, typed.type, typed.shape, {}, 0}});
    }
  }
  lay_out_safetensors(weights);
  io::Json settings{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"bias", "none"},
                    {"r", rank},
                    {"lora_alpha", rank},
                    {"base_model_name_or_path", AdapterSettings(adapter.folder).base()},
                    {"target_modules", modules}};
  if (!parameters.empty()) settings["target_parameters"] = parameters;
  return {{std::move(weights), {folder / kAdapterSettings, io::pretty(settings)}}, true};
}

}  // namespace mxfour::convert
