#include "convert/to_gguf.h"

#include <algorithm>
#include <deque>

#include "core/fail.h"
#include "format/bits.h"
#include "io/json.h"

namespace mxfour::convert {
namespace {

namespace gguf = io::gguf;
using gguf::Value;

struct OutType {
  std::string_view name;
  io::Type type;
  uint32_t file_type;
};

constexpr OutType kOutTypes[] = {
    {"bf16", io::kBf16, 32}, {"f16", io::kF16, 1}, {"f32", io::kF32, 0}, {"q8_0", io::kQ8, 7}};
constexpr uint32_t kMxfp4FileType = 38;

OutType choose_out_type(const std::string& name, const Model& model) {
  if (name == "auto")
    return kOutTypes[model.views.empty() || model.views[0].type() == io::kBf16 ? 0 : 1];
  for (const OutType& type : kOutTypes) {
    if (type.name == name) return type;
  }
  fail("--outtype", "must be auto, bf16, f16, f32 or q8_0, got ", name);
}

std::vector<io::Stored> choose_types(const Model& model, const io::Type& dense, bool pack,
                                     const Reporter& reporter) {
  std::vector<io::Stored> tensors;
  bool has_unpacked = false;
  for (size_t i = 0; i < model.views.size(); ++i) {
    const View& view = model.views[i];
    const bool is_experts = model.roles[i] == Role::kExperts;
    io::Type type = model.roles[i] == Role::kExact ? io::kF32 : dense;
    if (is_experts && (pack || view.type() == io::kMxfp4)) type = io::kMxfp4;
    has_unpacked |= is_experts && type != io::kMxfp4;
    if (view.columns() % type.block != 0) {
      if (type == io::kMxfp4)
        fail(view.data.label(), "cannot be packed, with rows of ", view.columns());
      reporter.warn(view.name + " becomes F16, since its rows are not whole Q8_0 blocks");
      type = io::kF16;
    }
    tensors.push_back({view.name, type, view.shape, nullptr, 0});
  }
  if (has_unpacked) {
    reporter.warn("the experts are not MXFP4 and become " + std::string(dense.name) +
                  "; --experts mxfp4 packs them");
  }
  return tensors;
}

/// The folder's own name or, in the Hub's cache, the model's.
std::string name_of(const io::Path& source) {
  const io::Path folder = canonical(source);
  const std::string cached = folder.parent_path().parent_path().filename();
  return cached.starts_with("models--") ? cached.substr(cached.rfind("--") + 2)
                                        : folder.filename().native();
}

void add_sampling(const io::Path& path, gguf::Keys& keys) {
  if (!exists(path)) return;
  const io::Json settings = io::read_json(path);
  if (const io::Json& top_k = io::member(settings, "top_k"); !top_k.is_null()) {
    keys.emplace_back("general.sampling.top_k",
                      Value::i32(io::to_integer(path.native(), "top_k", top_k, -1, INT32_MAX)));
  }
  for (const auto& [key, name] :
       {std::pair{"temperature", "temp"}, {"top_p", "top_p"}, {"min_p", "min_p"}}) {
    const io::Json& value = io::member(settings, key);
    if (value.is_null()) continue;
    if (!value.is_number() || std::abs(value.get<double>()) > 1e6)
      fail(path.native(), key, " must be a number, got ", io::brief(value));
    keys.emplace_back(std::string("general.sampling.") + name, Value::f32(value));
  }
}

void add_metadata(const io::Path& path, gguf::Keys& keys) {
  const auto reserved = {"general.architecture", "general.type", "general.alignment",
                         "general.file_type", "general.quantization_version"};
  const io::Json metadata = io::read_json(path);
  for (const auto& entry : metadata.items()) {
    const std::string& key = entry.key();
    if (!key.starts_with("general.") || key.size() > io::kMaxNameBytes ||
        std::count(reserved.begin(), reserved.end(), key) != 0) {
      fail(path.native(), key, " cannot be set; only descriptive general.* keys can");
    }
    if (entry.value().is_null() || entry.value().empty()) continue;
    if (!entry.value().is_array()) {
      gguf::set(keys, key, Value::text(io::to_text(path.native(), key, entry.value())));
      continue;
    }
    Value list = Value::array(gguf::Kind::kString);
    for (const io::Json& item : entry.value())
      list.append(Value::text(io::to_text(path.native(), "each item of " + key, item)));
    gguf::set(keys, key, std::move(list));
  }
}

io::Path output_path(const io::Path& source, const GgufOptions& options, std::string_view type) {
  std::string path = options.outfile.empty() ? source.native() : options.outfile;
  std::string upper(type);
  for (char& c : upper) c = static_cast<char>(std::toupper(c));
  for (const auto& [mark, text] : {std::pair<std::string_view, std::string_view>{"{ftype}", type},
                                   {"{outtype}", type},
                                   {"{FTYPE}", upper},
                                   {"{OUTTYPE}", upper}}) {
    for (size_t at = 0; (at = path.find(mark)) != std::string::npos;)
      path.replace(at, mark.size(), text);
  }
  if (!std::filesystem::is_directory(path)) return path;
  return io::Path(path) /
         (name_of(source) + "-" + (options.vocabulary_only ? "vocab" : upper) + ".gguf");
}

std::vector<Shard> split(const std::vector<io::Stored>& tensors, const GgufOptions& options) {
  std::vector<Shard> shards(1);
  for (const io::Stored& tensor : tensors) {
    const Shard& last = shards.back();
    const bool is_full = std::ssize(last.tensors) == options.max_tensors ||
                         (options.max_bytes > 0 && last.bytes + tensor.bytes() > options.max_bytes);
    if (is_full && !last.tensors.empty()) shards.emplace_back();
    shards.back().tensors.push_back(tensor);
    shards.back().bytes += round_up(tensor.bytes(), gguf::kAlignment);
  }
  if (shards.size() > gguf::kMaxShards)
    fail("convert", "that makes more than ", gguf::kMaxShards, " shards");
  return shards;
}

/// By identity, not by name: a link or the Hub's cache may give one file several.
void check_not_input(const io::Path& output, const io::Path& source, const io::Path& metadata) {
  if (!is_directory(io::folder_of(output))) fail(output.native(), "its folder does not exist");
  if (!exists(output)) return;
  if (!is_regular_file(output)) fail(output.native(), "exists, and is not a file");
  bool is_input = !metadata.empty() && equivalent(output, metadata);
  for (const auto& entry : std::filesystem::directory_iterator(source)) {
    is_input |=
        entry.path().extension() != ".gguf" && entry.exists() && equivalent(output, entry.path());
  }
  if (is_input) fail(output.native(), "is also an input");
}

}  // namespace

GgufPlan plan_gguf(const io::Path& source, const GgufOptions& options, const Reporter& reporter) {
  Model model = read_model(source, !options.vocabulary_only, reporter);
  const OutType out = choose_out_type(options.outtype, model);
  const std::vector<io::Stored> tensors =
      choose_types(model, out.type, options.pack_experts, reporter);
  const bool is_packed = std::any_of(tensors.begin(), tensors.end(),
                                     [](const auto& t) { return t.type == io::kMxfp4; });

  gguf::Keys keys{{"general.architecture", Value::text(model.architecture)},
                  {"general.type", Value::text("model")},
                  {"general.name", Value::text(name_of(source))},
                  {"general.file_type",
                   Value::u32(is_packed && out.type != io::kQ8 ? kMxfp4FileType : out.file_type)},
                  {"general.quantization_version", Value::u32(2)}};
  add_sampling(source / "generation_config.json", keys);
  if (!options.metadata.empty()) add_metadata(options.metadata, keys);
  if (!options.model_name.empty()) gguf::set(keys, "general.name", Value::text(options.model_name));
  std::move(model.keys.begin(), model.keys.end(), std::back_inserter(keys));
  gguf::Keys tokenizer = read_tokenizer(source, model.vocabulary, reporter);
  std::move(tokenizer.begin(), tokenizer.end(), std::back_inserter(keys));

  GgufPlan plan{std::move(model.views), split(tensors, options)};
  const io::Path whole = output_path(source, options, out.name);
  const auto count = static_cast<int>(plan.shards.size());
  for (int index = 0; index < count; ++index, keys.clear()) {  // the first shard has the keys
    Shard& shard = plan.shards[index];
    if (count > 1) {
      keys.emplace_back("split.no", Value::u16(index));
      keys.emplace_back("split.count", Value::u16(count));
      keys.emplace_back("split.tensors.count", Value::i32(static_cast<int>(tensors.size())));
    }
    shard.path = count > 1 ? gguf::shard_path(whole, index, count) : whole;
    check_not_input(shard.path, source, options.metadata);
    shard.header = gguf::lay_out(keys, shard.tensors);
    shard.bytes += std::ssize(shard.header);
  }
  return plan;
}

void write_gguf(const GgufPlan& plan, const Reporter& reporter) {
  uint64_t needed = 0;
  for (const Shard& shard : plan.shards) needed += shard.bytes;
  const io::Path& first = plan.shards[0].path;
  if (const uint64_t free = space(io::folder_of(first)).available; free < needed) {
    fail(first.native(), "needs ", needed, " bytes, and its disk has ", free, " free");
  }

  std::deque<io::OutputFile> files;
  std::vector<std::pair<const io::OutputFile*, const io::Stored*>> places;
  for (const Shard& shard : plan.shards) {
    const io::OutputFile& file = files.emplace_back(shard.path);
    file.resize(shard.bytes);
    file.write(0, std::ssize(shard.header), shard.header.data());
    for (const io::Stored& tensor : shard.tensors) places.emplace_back(&file, &tensor);
  }
  for_each_piece(plan.views, reporter, [&](size_t index, Piece piece, Scratches& scratch) {
    const auto [file, tensor] = places[index];
    const int64_t row_bytes = tensor->type.bytes_of(plan.views[index].columns());
    plan.views[index].encode(piece, tensor->type, scratch[0]);
    file->write(tensor->offset + piece.first * row_bytes, piece.rows * row_bytes,
                scratch[0].blocks.data());
  });
  for (const io::OutputFile& file : files) file.flush();
  for (io::OutputFile& file : files) file.commit();
}

}  // namespace mxfour::convert
