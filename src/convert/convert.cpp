// Chooses the kind of output, its name, and each tensor's type.
#include "convert/convert.h"

#include <algorithm>
#include <cctype>

#include "convert/identity.h"
#include "convert/retype.h"
#include "convert/targets.h"
#include "convert/typist.h"
#include "core/fail.h"

namespace mxfour::convert {
namespace {

Target choose_target(const Model& model, const Options& options) {
  if (options.target) return *options.target;
  const io::Path path = options.outfile;
  if (path.extension() == ".gguf" || is_regular_file(path)) return Target::kGguf;
  // llama.cpp's script puts a GGUF into a folder that exists.
  const bool as_script = !model.keys && (model.adapter.empty() || model.adapter == model.source) &&
                         (path.empty() || is_directory(path));
  return as_script ? Target::kGguf : Target::kFolder;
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

void add_option_inputs(const Options& options, std::vector<io::Path>& inputs) {
  inputs.insert(inputs.end(), {options.metadata, options.chat_template});
  if (!is_directory(options.tokenizer)) return;
  for (const auto& entry : std::filesystem::directory_iterator(options.tokenizer)) {
    if (entry.path().extension() != ".gguf") inputs.push_back(entry.path());
  }
}

/// With `updates` merged in, unless that is null.
Plan plan_model(Model model, const Adapter* updates, const Options& options, Survival& survival,
                const Reporter& reporter) {
  const Target target = choose_target(model, options);
  if (updates == nullptr || !updates->changes_tables()) drop_tied_head(model);
  if (options.quantizes || (updates != nullptr && !base_identity(updates->folder).empty())) {
    for (Tensor& tensor : model.tensors) {
      if (tensor.spec.role == Role::kExperts) tensor.view = as_packed(tensor.view);
    }
  }
  Typist typist(model, updates, options, target);
  const io::Path path = output_path(model.source, options, target, typist.dense());
  for (Tensor& tensor : model.tensors) {
    const io::Type type = typist.choose(tensor);
    const std::string& name = tensor.spec.name;
    if (options.type) tensor.spec.is_fp8 = false;
    if (updates != nullptr && updates->wholes.contains(name))
      tensor.view = updates->wholes.at(name);
    tensor.view = updates != nullptr && updates->loras.contains(name)
                      ? merged(tensor, updates->loras.at(name), updates->alpha, type, survival)
                      : converted(tensor.view, type);
  }
  add_option_inputs(options, model.inputs);
  Plan plan = target == Target::kGguf ? plan_gguf(model, path, typist.dense(), options, reporter)
                                      : plan_folder(model, path, options, reporter);
  check_destination(plan, model.inputs);
  typist.warn(reporter);
  return plan;
}

Plan plan_merged(const io::Path& source, const io::Path& adapter, const Options& options,
                 Survival& survival, const Reporter& reporter) {
  Model model = read_model(source, true, reporter);
  const Adapter updates = read_adapter(adapter, model);
  if (!options.takes_any_base) check_base(adapter, identity_of(model));
  model.adapter = adapter;
  model.inputs.insert(model.inputs.end(), updates.inputs.begin(), updates.inputs.end());
  return plan_model(std::move(model), &updates, options, survival, reporter);
}

/// PEFT saves an adapted embedding or head whole, changed or not. Only factors can go on from here.
void check_wholes(const Adapter& adapter, const io::Path& base) {
  const auto holds_weights = [](const io::Path& file) {
    return file.extension() == ".safetensors";
  };
  std::optional<Model> model;
  for (const auto& [name, saved] : adapter.wholes) {
    if (!adapter.loras.contains(name))
      fail(saved.label, "is a whole weight, which only `merge` can carry");
    if (is_directory(base) &&
        std::ranges::none_of(std::filesystem::directory_iterator(base), holds_weights))
      fail(saved.label, "may differ from the model's own; give --base a folder with the weights");
    if (!model) model = read_model(base, true, {});
    for (const Tensor& own : model->tensors) {
      if (own.spec.name != name) continue;
      for_each_piece({&saved, 1}, {}, [&](size_t, Window piece) {
        const Buffer<float> values = decode(saved, piece);
        if (!std::equal(&values[0], &values[piece.size()], decode(own.view, piece).get()))
          fail(saved.label, "differs from the model's own, which only `merge` can carry");
      });
    }
  }
}

Plan plan_adapter(const io::Path& folder, const Options& options, const Reporter& reporter) {
  const io::Type type = options.type.value_or(io::kF32);
  const Target target = options.server == Server::kNone ? Target::kGguf : Target::kFolder;
  if (options.target.value_or(target) != target) {
    fail(folder.native(),
         "an adapter converts to a GGUF or, with --for, to a server's folder; `merge` makes a "
         "model of it");
  }
  const Model base = read_model(options.base.empty() ? base_of(folder) : options.base, false, {});
  Adapter adapter = read_adapter(folder, base);
  check_wholes(adapter, base.source);
  const io::Path path = output_path(folder, options, target, type);
  Plan plan = target == Target::kGguf ? plan_gguf(adapter, base, path, type, options)
                                      : plan_for_server(adapter, base, path, options, reporter);
  adapter.inputs.insert(adapter.inputs.end(), base.inputs.begin(), base.inputs.end());
  add_option_inputs(options, adapter.inputs);
  check_destination(plan, adapter.inputs);
  return plan;
}

}  // namespace

Plan plan_conversion(const io::Path& source, const Options& options, Survival& survival,
                     const Reporter& reporter) {
  const bool wants_adapter = !options.base.empty() || options.server != Server::kNone;
  if (!is_adapter(source) && wants_adapter)
    fail(source.native(), "has no adapter_config.json, and --base and --for are for adapters");
  if (is_adapter(source) && (wants_adapter || !exists(source / "config.json")))
    return plan_adapter(source, options, reporter);
  if (is_adapter(source) && !options.vocabulary_only)
    return plan_merged(source, source, options, survival, reporter);
  return plan_model(read_model(source, !options.vocabulary_only, reporter), nullptr, options,
                    survival, reporter);
}

Plan plan_merge(const io::Path& model, const io::Path& adapter, const Options& options,
                Survival& survival, const Reporter& reporter) {
  if (options.outfile.empty()) fail("merge", "needs --outfile, to name the merged model");
  io::Path source = model;
  if (source.empty()) source = exists(adapter / "config.json") ? adapter : base_of(adapter);
  if (is_adapter(source) && is_adapter(adapter) && !equivalent(source, adapter))
    fail(source.native(),
         "holds an adapter of its own; fold that in first with `convert`, or move it out");
  return plan_merged(source, adapter, options, survival, reporter);
}

}  // namespace mxfour::convert
