// mxfour-ckpt: arguments and output. The work is in src/convert.
#include <getopt.h>

#include <charconv>
#include <csignal>
#include <iomanip>

#include "console.h"
#include "convert/examine.h"
#include "convert/to_gguf.h"
#include "core/fail.h"
#include "io/json.h"

namespace mxfour::tools {
namespace {

constexpr std::string_view kUsage =
    R"(usage: mxfour-ckpt convert SOURCE [options]   a gpt-oss folder to GGUF
       mxfour-ckpt inspect PATH [--json]      tensors, types, sizes and validity
       mxfour-ckpt diff A B                   decoded values; exit status 1 if they differ

options of convert:
  --outfile PATH           a file or a folder (default: SOURCE); {ftype} becomes the type
  --outtype TYPE           auto, bf16, f16, f32 or q8_0, for all but packed experts
  --experts mxfp4          pack experts that are not packed yet
  --model-name NAME        default: the folder's
  --metadata FILE          JSON with general.* keys
  --vocab-only             keys and no tensors
  --split-max-size N[KMG]  of the tensors in a shard, in powers of 1000
  --split-max-tensors N    in a shard
  --dry-run                check the headers and show the plan, but write nothing
  --verbose                list the tensors
)";

struct UsageError : Error {
  using Error::Error;
};

struct Arguments {
  std::vector<std::string> paths;
  std::map<std::string, std::string> flags;

  [[nodiscard]] bool has(const std::string& flag) const { return flags.contains(flag); }
  [[nodiscard]] std::string get(const std::string& flag, const std::string& usual = "") const {
    return has(flag) ? flags.at(flag) : usual;
  }

  /// 0 if the flag is absent.
  [[nodiscard]] int64_t size(const std::string& flag, bool with_units) const {
    const std::string text = get(flag, "0");
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const std::map<std::string, int64_t> units{
        {"", 1}, {"K", 1'000}, {"M", 1'000'000}, {"G", 1'000'000'000}};
    const auto unit = units.find(end);
    if (error != std::errc() || unit == units.end() || (!with_units && unit->second > 1) ||
        value < 0 || value > INT64_MAX / unit->second) {
      throw UsageError("--" + flag + " must be a whole number" +
                       (with_units ? ", with K, M or G if wanted" : "") + "; got " + text);
    }
    return value * unit->second;
  }
};

/// `words` begins with the command. A flag's name that ends in '=' takes a value.
Arguments parse(std::span<char*> words, size_t paths, std::vector<std::string> names) {
  std::vector<option> options;
  for (std::string& name : names) {
    const bool has_value = name.ends_with('=');
    if (has_value) name.pop_back();
    options.push_back({name.c_str(), has_value ? required_argument : no_argument, nullptr, 0});
  }
  options.emplace_back();
  Arguments arguments;
  for (int index = 0, found = 0; (found = getopt_long(static_cast<int>(words.size()), words.data(),
                                                      ":", options.data(), &index)) != -1;) {
    if (found != 0)
      throw UsageError(std::string(words[optind - 1]) +
                       (found == ':' ? " needs a value" : " is not an option here"));
    arguments.flags[names[index]] = optarg == nullptr ? "" : optarg;
  }
  arguments.paths.assign(words.begin() + optind, words.end());
  if (arguments.paths.size() != paths)
    throw UsageError(std::string(words[0]) + (paths == 1 ? " takes one path" : " takes two paths"));
  return arguments;
}

void print_tensor(const std::string& name, const io::Type& type, const io::Shape& shape) {
  std::cout << std::left << std::setw(56) << printable(name) << ' ' << std::setw(8) << type.name
            << std::setw(22) << io::to_string(shape) << std::right << std::setw(13)
            << type.bytes_of(io::elements_of(shape)) << '\n';
}

int run_convert(std::span<char*> words) {
  const Arguments arguments =
      parse(words, 1,
            {"outfile=", "outtype=", "experts=", "model-name=", "metadata=", "vocab-only",
             "split-max-size=", "split-max-tensors=", "dry-run", "verbose", "use-temp-file",
             "no-lazy", "bigendian", "no-tensor-first-split"});
  for (const std::string flag : {"bigendian", "no-tensor-first-split"}) {
    if (arguments.has(flag)) throw UsageError("--" + flag + " is not supported");
  }
  if (arguments.get("experts", "mxfp4") != "mxfp4") throw UsageError("--experts must be mxfp4");
  Console console;
  const convert::GgufOptions options{.outfile = arguments.get("outfile"),
                                     .outtype = arguments.get("outtype", "auto"),
                                     .pack_experts = arguments.has("experts"),
                                     .vocabulary_only = arguments.has("vocab-only"),
                                     .model_name = arguments.get("model-name"),
                                     .metadata = arguments.get("metadata"),
                                     .max_bytes = arguments.size("split-max-size", true),
                                     .max_tensors = arguments.size("split-max-tensors", false)};
  const convert::GgufPlan plan = plan_gguf(arguments.paths[0], options, console.reporter());
  if (!arguments.has("dry-run")) write_gguf(plan, console.reporter());
  console.wipe();
  for (const convert::Shard& shard : plan.shards) {
    for (const io::Stored& tensor : shard.tensors) {
      if (arguments.has("verbose")) print_tensor(tensor.name, tensor.type, tensor.shape);
    }
    std::cout << (arguments.has("dry-run") ? "Would write " : "Wrote ") << shard.path.native()
              << ": " << shard.tensors.size() << " tensors, " << shard.bytes << " bytes\n";
  }
  return 0;
}

void print_json(const convert::Contents& contents, const std::vector<std::string>& problems) {
  io::Json all{{"format", contents.is_gguf ? "gguf" : "safetensors"},
               {"keys", io::Json::object()},
               {"tensors", io::Json::array()},
               {"problems", problems},
               {"valid", problems.empty()}};
  for (const auto& [name, value] : contents.keys) {
    all["keys"][name] =
        value.integer() ? io::Json(value.integer().value_or(0)) : io::Json(value.describe());
  }
  for (const convert::View& view : contents.views) {
    all["tensors"].push_back({{"name", view.name},
                              {"type", view.type().name},
                              {"shape", view.shape},
                              {"bytes", view.type().bytes_of(io::elements_of(view.shape))},
                              {"checked", view.can_decode()}});
  }
  std::cout << all.dump(1, ' ', true, io::Json::error_handler_t::replace) << '\n';
}

int run_inspect(std::span<char*> words) {
  const Arguments arguments = parse(words, 1, {"json"});
  const convert::Contents contents = convert::open_contents(arguments.paths[0]);
  const std::vector<std::string> problems = find_problems(contents, Console().reporter());
  if (arguments.has("json")) {
    print_json(contents, problems);
    return problems.empty() ? 0 : 1;
  }
  for (const auto& [name, value] : contents.keys)
    std::cout << printable(name + " = " + value.describe()) << '\n';
  int64_t bytes = 0;
  int64_t unchecked = 0;
  for (const convert::View& view : contents.views) {
    print_tensor(view.name, view.type(), view.shape);
    bytes += view.type().bytes_of(io::elements_of(view.shape));
    unchecked += view.can_decode() ? 0 : 1;
  }
  for (const std::string& problem : problems) std::cout << printable(problem) << '\n';
  std::cout << contents.views.size() << " tensors, " << bytes << " bytes: " << problems.size()
            << " invalid, " << unchecked << " of types whose values are not checked\n";
  return problems.empty() ? 0 : 1;
}

int run_diff(std::span<char*> words) {
  const Arguments arguments = parse(words, 2, {});
  const auto [tensors, differences] =
      convert::compare(arguments.paths[0], arguments.paths[1], Console().reporter());
  for (const std::string& line : differences) std::cout << printable(line) << '\n';
  std::cout << tensors << " tensors compared, " << differences.size() << " differences\n";
  return differences.empty() ? 0 : 1;
}

int run(std::span<char*> words) {
  for (const std::string_view word : words) {
    if (word != "--help" && word != "-h") continue;
    std::cout << kUsage;
    return 0;
  }
  const std::string command = words.empty() ? "" : words[0];
  if (command == "convert") return run_convert(words);
  if (command == "inspect") return run_inspect(words);
  if (command == "diff") return run_diff(words);
  throw UsageError("the command must be convert, inspect or diff");
}

}  // namespace
}  // namespace mxfour::tools

int main(int count, char** words) {
  using mxfour::tools::printable;
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then an error like a full disk
  try {
    return mxfour::tools::run(std::span(words, count).subspan(1));
  } catch (const mxfour::tools::UsageError& error) {
    std::cerr << "mxfour-ckpt: " << printable(error.what()) << " (see --help)\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "mxfour-ckpt: " << printable(error.what()) << '\n';
    return 1;
  }
}
