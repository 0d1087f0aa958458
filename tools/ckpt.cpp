// mxfour-ckpt: arguments and output. The work is in src/convert.
#include <sys/prctl.h>
#include <sys/resource.h>

#include <csignal>
#include <iomanip>

#include "arguments.h"
#include "console.h"
#include "convert/convert.h"
#include "convert/examine.h"
#include "convert/retype.h"
#include "io/json.h"

namespace mxfour::tools {
namespace {

constexpr std::string_view kUsage =
    R"(usage: mxfour-ckpt convert SOURCE [options]         a model or an adapter, to another form
       mxfour-ckpt convert --print-supported-models
       mxfour-ckpt merge [MODEL] ADAPTER [options]  a model with an adapter folded in
       mxfour-ckpt inspect PATH [--json]            tensors, types, sizes and validity
       mxfour-ckpt diff A B                         decoded values; exit status 1 if they differ

gpt-oss goes from a folder or a GGUF to either, and Qwen3-MoE, Mixtral, Granite MoE and Llama
from a folder. DeepSeek-V4 goes to a GGUF, and a PEFT adapter to a GGUF or a server's folder.

options of convert and merge:
  --outfile PATH           NAME.gguf, or a new folder; {ftype} becomes the type. A folder
                           converts to a GGUF inside PATH if that exists (default: SOURCE)
  --to gguf|folder         whatever PATH suggests
  --outtype TYPE           auto, bf16, f16, f32 or q8_0, for all but packed experts
  --quantize               start from the packed experts that mxfour trains on
  --experts mxfp4|bf16     pack or unpack the experts
  --tokenizer DIR          for a source without one
  --chat-template FILE     instead of the tokenizer's
  --base MODEL             an adapter's model, of which only the settings are read
  --for vllm|sglang        write an adapter as that server loads it
  --any-base               merge an adapter that was trained on other weights
  --model-name NAME        default: the folder's
  --metadata FILE          JSON with general.* keys
  --vocab-only             keys and no tensors
  --split-max-size N[KMG]  of the tensors in a shard, in powers of 1000
  --split-max-tensors N    in a shard
  --no-tensor-first-split  the first shard has the keys alone
  --dry-run                check the headers and show the plan, but write nothing
  --verbose                list the tensors
)";

/// Flags of llama.cpp's scripts that ask for something else than is done here.
constexpr std::pair<const char*, const char*> kExplained[] = {
    {"bigendian", "only little-endian files are written"},
    {"remote", "this program reads local files; `mxfour convert` takes a Hub id"},
    {"mmproj", "these models have no vision or audio part"},
    {"mtp", "DeepSeek-V4's drafter is not converted"},
    {"dspark", "DeepSeek-V4's drafter is not converted"},
    {"mistral-format", "only Hugging Face's layout is read"},
    {"fuse-gate-up-exps", "llama.cpp reads these models' gate and up apart"},
    {"fuse-qkv", "q, k and v are written apart, which llama.cpp reads as well"},
    {"trust-remote-code", "a model's own code is never run"}};

void print_tensor(const std::string& name, const io::Type& type, const io::Shape& shape) {
  std::cout << std::left << std::setw(56) << printable(name) << ' ' << std::setw(8) << type.name
            << std::setw(22) << io::to_string(shape) << std::right << std::setw(13)
            << type.bytes_of(io::elements_of(shape)) << '\n';
}

Arguments parse_conversion(std::span<char*> words) {
  const bool merges = std::string_view(words[0]) == "merge";
  std::set<std::string> names{
      "outfile=", "to=", "outtype=", "experts=", "tokenizer=", "chat-template=", "model-name=",
      "metadata=", "split-max-size=", "split-max-tensors=", "no-tensor-first-split", "dry-run",
      "verbose", "any-base", "quantize", "revision=",
      // These ask for what is done anyway, or for a way of doing it that makes no difference.
      "use-temp-file", "no-lazy", "no-mtp", "no-nextn"};
  if (!merges) names.insert({"base=", "for=", "vocab-only"});
  for (const auto& explained : kExplained) names.insert(explained.first);
  Arguments arguments = parse(words, merges ? 2 : 1, names, merges);
  for (const auto& [flag, reason] : kExplained) {
    if (arguments.has(flag)) throw UsageError(std::string("--") + flag + ": " + reason);
  }
  if (arguments.get("outtype") == "mxfp4")
    throw UsageError("only experts can be MXFP4; --experts mxfp4 packs them");
  return arguments;
}

convert::Options options_of(const Arguments& arguments) {
  using convert::ExpertStorage;
  using convert::Server;
  using convert::Target;
  return {
      .target = arguments.choose<std::optional<Target>>(
          "to", {{"auto", {}}, {"gguf", Target::kGguf}, {"folder", Target::kFolder}}),
      .outfile = arguments.get("outfile"),
      .type = arguments.choose<std::optional<io::Type>>("outtype", {{"auto", {}},
                                                                    {"bf16", io::kBf16},
                                                                    {"f16", io::kF16},
                                                                    {"f32", io::kF32},
                                                                    {"q8_0", io::kQ8}}),
      .experts = arguments.choose<ExpertStorage>("experts", {{"auto", ExpertStorage::kAsFound},
                                                             {"mxfp4", ExpertStorage::kPacked},
                                                             {"bf16", ExpertStorage::kUnpacked}}),
      .limits = {arguments.size("split-max-size", true),
                 arguments.size("split-max-tensors", false)},
      .tokenizer = arguments.get("tokenizer"),
      .chat_template = arguments.get("chat-template"),
      .base = arguments.get("base"),
      .server = arguments.has("for")
                    ? arguments.choose<Server>(
                          "for", {{"vllm", Server::kVllm}, {"sglang", Server::kSglang}})
                    : Server::kNone,
      .takes_any_base = arguments.has("any-base"),
      .quantizes = arguments.has("quantize"),
      .vocabulary_only = arguments.has("vocab-only"),
      .keys_apart = arguments.has("no-tensor-first-split"),
      .model_name = arguments.get("model-name"),
      .metadata = arguments.get("metadata")};
}

void carry_out(const convert::Plan& plan, const Arguments& arguments) {
  if (!arguments.has("dry-run")) write(plan, Console().reporter());
  for (const convert::Output& file : plan.files) {
    for (const convert::Placement& each : file.placements) {
      if (!arguments.has("verbose")) break;
      print_tensor(each.tensor.name, each.view.type, each.view.shape);
    }
    std::cout << (arguments.has("dry-run") ? "Would write " : "Wrote ") << file.path.native()
              << ": ";
    if (!file.placements.empty()) std::cout << file.placements.size() << " tensors, ";
    std::cout << file.bytes << " bytes\n";
  }
}

void print_survival(const std::string& group, const convert::Tally& tally) {
  if (tally.update == 0) {
    std::cout << group << ": the update is zero\n";
    return;
  }
  std::cout << std::fixed << std::setprecision(1) << group << ": " << 100 * tally.survived()
            << "% of the update survived rounding, beside noise of " << 100 * tally.noise()
            << "% of it; the update is " << std::setprecision(2) << 100 * tally.size()
            << "% of the weights" << std::endl;
  if (tally.is_kept()) return;
  Console().reporter().warn("most of the update to the " + group + " is lost" +
                            (tally.survived() < 0.5 ? "" : " in noise") +
                            "; keep the adapter unmerged, or merge with " +
                            (group.ends_with("MXFP4") ? "no --experts" : "a wider --outtype"));
}

/// convert or merge.
int run_conversion(std::span<char*> words) {
  if (words.size() == 2 && std::string_view(words[1]) == "--print-supported-models") {
    std::cout << "GptOssForCausalLM\nDeepseekV4ForCausalLM\nQwen3MoeForCausalLM\n"
                 "MixtralForCausalLM\nGraniteMoeForCausalLM\nLlamaForCausalLM\n";
    return 0;
  }
  const Arguments arguments = parse_conversion(words);
  if (arguments.has("revision"))
    throw UsageError("--revision is for `mxfour convert`, which takes a Hub id");
  const std::vector<std::string>& paths = arguments.paths;
  const convert::Options options = options_of(arguments);
  convert::Survival survival;
  carry_out(std::string_view(words[0]) == "convert"
                ? plan_conversion(paths[0], options, survival, Console().reporter())
                : plan_merge(paths.size() == 1 ? "" : paths[0], paths.back(), options, survival,
                             Console().reporter()),
            arguments);
  for (const auto& [group, tally] : survival.groups) print_survival(group, tally);
  return 0;
}

/// For the `mxfour` command, which downloads nothing until the flags are known to be good. Prints
/// each flag as one word, then "--" and the paths, with a zero byte after each.
int run_parse(std::span<char*> words) {
  const Arguments arguments = parse_conversion(words);
  options_of(arguments);
  for (const auto& [name, value] : arguments.flags)
    std::cout << "--" << name << (value.empty() ? "" : "=") << value << '\0';
  std::cout << "--" << '\0';
  for (const std::string& path : arguments.paths) std::cout << path << '\0';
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
  for (const auto& [name, view] : contents.tensors) {
    all["tensors"].push_back({{"name", name},
                              {"type", view.type.name},
                              {"shape", view.shape},
                              {"bytes", view.bytes()},
                              {"checked", convert::can_decode(view.type)}});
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
  for (const auto& [name, view] : contents.tensors) {
    print_tensor(name, view.type, view.shape);
    bytes += view.bytes();
    unchecked += convert::can_decode(view.type) ? 0 : 1;
  }
  for (const std::string& problem : problems) std::cout << printable(problem) << '\n';
  std::cout << contents.tensors.size() << " tensors, " << bytes << " bytes: " << problems.size()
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
  if (command == "convert" || command == "merge") return run_conversion(words);
  if (command == "inspect") return run_inspect(words);
  if (command == "diff") return run_diff(words);
  if (command == "--parse" && words.size() > 1) return run_parse(words.subspan(1));
  throw UsageError("the command must be convert, merge, inspect or diff");
}

}  // namespace
}  // namespace mxfour::tools

int main(int count, char** words) {
  using mxfour::tools::printable;
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then an error like a full disk
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // every shard stays open
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  if (const char* parent = std::getenv("MXFOUR_PARENT")) {  // which started this, and may be killed
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (std::to_string(getppid()) != parent) return 1;
  }
  try {
    const int status = mxfour::tools::run(std::span(words, count).subspan(1));
    if (!std::cout.flush()) throw mxfour::Error("standard output could not be written");
    return status;
  } catch (const mxfour::tools::UsageError& error) {
    std::cerr << "mxfour-ckpt: " << printable(error.what()) << " (see --help)\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "mxfour-ckpt: " << printable(error.what()) << '\n';
    return 1;
  }
}
