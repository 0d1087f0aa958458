// Chooses the kind of output, its name, and each tensor's type.
#include "convert/convert.h"

#include <algorithm>
#include <atomic>
#include <cctype>

#include "convert/retype.h"
#include "convert/targets.h"
#include "core/fail.h"
#include "format/bits.h"

namespace mxfour::convert {
namespace {

Target choose_target(const Model& model, const Options& options, bool is_merge) {
  if (options.target) return *options.target;
  const io::Path path = options.outfile;
  if (path.extension() == ".gguf" || is_regular_file(path)) return Target::kGguf;
  // llama.cpp's script puts a GGUF into a folder that exists.
  const bool as_script = !model.keys && !is_merge && (path.empty() || is_directory(path));
  return as_script || model.family->publish == nullptr ? Target::kGguf : Target::kFolder;
}

io::Path output_path(const io::Path& source, const Options& options, Target target,
                     const io::Type& type) {
  std::string path = options.outfile;
  if (path.empty() && (target == Target::kFolder || !is_directory(source)))
    fail(source.native(), "needs --outfile, to name what it becomes");
  if (path.empty()) path = source;
  std::string lower(type.name);
  for (char& c : lower) c = static_cast<char>(std::tolower(c));
  for (const auto& [mark, text] : {std::pair<std::string_view, std::string_view>{"{ftype}", lower},
                                   {"{outtype}", lower},
                                   {"{FTYPE}", type.name},
                                   {"{OUTTYPE}", type.name}}) {
    for (size_t at = 0; (at = path.find(mark)) != std::string::npos;)
      path.replace(at, mark.size(), text);
  }
  if (target == Target::kGguf && std::filesystem::is_directory(path)) {
    const std::string kind(options.vocabulary_only ? "vocab" : type.name);
    return io::Path(path) / (name_of(source) + "-" + kind + ".gguf");
  }
  while (target == Target::kFolder && path.size() > 1 && path.ends_with('/')) path.pop_back();
  if (!is_directory(io::folder_of(path))) fail(path, "its folder does not exist");
  return path;
}

bool is_exact_in_bf16(const View& view) {
  std::atomic<bool> is_exact = true;
  for_each_piece({&view, 1}, {}, [&](size_t, Window piece) {
    const Buffer<float> values = decode(view, piece);
    if (std::any_of(&values[0], &values[piece.size()], [](float v) { return to_bits(v) << 16; }))
      is_exact = false;
  });
  return is_exact;
}

/// Each tensor's type, and the warnings that go with them.
class Typist {
 public:
  Typist(const Model& model, const Options& options, Target target)
      : target_(target), asked_(options.type), experts_(options.experts), dense_(usual(model)) {
    if (target == Target::kFolder && asked_ == io::kQ8)
      fail("--outtype", "a folder cannot hold q8_0; it can hold bf16, f16 and f32");
  }

  [[nodiscard]] const io::Type& dense() const { return dense_; }

  io::Type choose(const Tensor& tensor) {
    const Role role = tensor.spec.role;
    const bool is_packed = tensor.view.type == io::kMxfp4;
    if (role == Role::kExperts) {
      if (experts_ == ExpertStorage::kPacked) return io::kMxfp4;
      if (experts_ == ExpertStorage::kUnpacked) return io::kBf16;
      if (is_packed) return io::kMxfp4;
    }
    io::Type type = target_ == Target::kGguf ? in_gguf(tensor) : in_folder(tensor);
    if (tensor.view.columns() % type.block != 0) {
      notes_.insert(tensor.spec.name + " becomes F16, since its rows are not whole Q8_0 blocks");
      type = io::kF16;
    }
    if (role == Role::kExperts) {
      notes_.insert("the experts are not MXFP4 and become " + std::string(type.name) +
                    "; --experts mxfp4 packs them");
    }
    if (tensor.was_fp8 && type == io::kQ8) {
      notes_.insert(
          "FP8 to Q8_0 is lossy; --outtype bf16 keeps every value whose scale is a power of two");
    }
    if (tensor.view.type == io::kQ8 && type.bytes == 2)
      notes_.insert("Q8_0 weights are rounded to 16 bits; --outtype f32 keeps every value");
    return type;
  }

  void warn(const Reporter& reporter) const {
    for (const std::string& note : notes_) reporter.warn(note);
  }

 private:
  [[nodiscard]] io::Type usual(const Model& model) const {
    if (asked_ || target_ == Target::kFolder || model.tensors.empty())
      return asked_.value_or(io::kBf16);
    const auto is_kept_fp8 = [](const Tensor& t) {
      return t.was_fp8 && t.spec.role == Role::kKept;
    };
    if (std::any_of(model.tensors.begin(), model.tensors.end(), is_kept_fp8)) return io::kQ8;
    const io::Type& first = model.tensors[0].view.type;
    return first == io::kBf16 || (model.keys && first != io::kMxfp4) ? first : io::kF16;
  }

  [[nodiscard]] io::Type in_gguf(const Tensor& tensor) const {
    if (tensor.spec.role == Role::kExact) return io::kF32;
    return tensor.spec.role == Role::kKept && !tensor.was_fp8 ? tensor.view.type : dense_;
  }

  [[nodiscard]] io::Type in_folder(const Tensor& tensor) const {
    const io::Type& own = tensor.view.type;
    if (tensor.was_fp8 || own.block > 1) return dense_;
    if (tensor.spec.role != Role::kExact) return asked_.value_or(own);
    if (asked_ == io::kF32) return io::kF32;
    return own == io::kF32 && is_exact_in_bf16(tensor.view) ? io::kBf16 : own;  // as published
  }

  Target target_;
  std::optional<io::Type> asked_;
  ExpertStorage experts_;
  io::Type dense_;
  std::set<std::string> notes_;
};

void add_option_inputs(const Options& options, std::vector<io::Path>& inputs) {
  inputs.insert(inputs.end(), {options.metadata, options.chat_template});
  if (!is_directory(options.tokenizer)) return;
  for (const auto& entry : std::filesystem::directory_iterator(options.tokenizer)) {
    if (entry.path().extension() != ".gguf") inputs.push_back(entry.path());
  }
}

/// `finish` gives a tensor its type, and does whatever else is to be done to it.
Plan plan_model(Model model, const Options& options, bool is_merge, const Reporter& reporter,
                const std::function<View(const Tensor&, const io::Type&)>& finish) {
  const Target target = choose_target(model, options, is_merge);
  Typist typist(model, options, target);
  const io::Path path = output_path(model.source, options, target, typist.dense());
  for (Tensor& tensor : model.tensors) tensor.view = finish(tensor, typist.choose(tensor));
  add_option_inputs(options, model.inputs);
  Plan plan = target == Target::kGguf ? plan_gguf(model, path, typist.dense(), options, reporter)
                                      : plan_folder(model, path, options, reporter);
  check_not_input(plan, model.inputs);
  typist.warn(reporter);
  return plan;
}

Plan plan_adapter(const io::Path& folder, const Options& options, const Reporter& reporter) {
  const io::Type type = options.type.value_or(io::kF32);
  if (options.target == Target::kFolder)
    fail(folder.native(), "an adapter converts to a GGUF only; `merge` makes a model of it");
  const Model base = read_model(options.base.empty() ? base_of(folder) : options.base, false, {});
  Adapter adapter = read_adapter(folder, base, reporter);
  Plan plan = plan_gguf(adapter, *base.family, output_path(folder, options, Target::kGguf, type),
                        type, options);
  adapter.inputs.insert(adapter.inputs.end(), base.inputs.begin(), base.inputs.end());
  add_option_inputs(options, adapter.inputs);
  check_not_input(plan, adapter.inputs);
  return plan;
}

}  // namespace

Plan plan_conversion(const io::Path& source, const Options& options, const Reporter& reporter) {
  if (is_adapter(source)) {
    if (!options.base.empty() || !exists(source / "config.json"))
      return plan_adapter(source, options, reporter);
    reporter.warn(source.native() + " also holds an adapter, which is left out; see --base");
  } else if (!options.base.empty()) {
    fail(source.native(), "has no adapter_config.json, and --base is for adapters");
  }
  return plan_model(
      read_model(source, !options.vocabulary_only, reporter), options, false, reporter,
      [](const Tensor& tensor, const io::Type& type) { return converted(tensor.view, type); });
}

Plan plan_merge(const io::Path& source, const io::Path& adapter, const Options& options,
                Survival& survival, const Reporter& reporter) {
  if (options.outfile.empty()) fail("merge", "needs --outfile, to name the merged model");
  Model model = read_model(source, true, reporter);
  const Adapter updates = read_adapter(adapter, model, reporter);
  model.inputs.insert(model.inputs.end(), updates.inputs.begin(), updates.inputs.end());
  return plan_model(std::move(model), options, true, reporter,
                    [&](const Tensor& tensor, const io::Type& type) {
                      const auto found = updates.loras.find(tensor.spec.name);
                      if (found == updates.loras.end()) return converted(tensor.view, type);
                      return merged(tensor, found->second, updates.alpha, type, survival);
                    });
}

}  // namespace mxfour::convert
