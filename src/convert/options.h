#pragma once

#include "convert/output.h"

namespace mxfour::convert {

enum class Target { kGguf, kFolder };
enum class ExpertStorage { kAsFound, kPacked, kUnpacked };
enum class Server { kNone, kVllm, kSglang };

struct Options {
  std::optional<Target> target;  // by default, what `outfile` suggests
  std::string outfile;           // "{ftype}" is filled in
  std::optional<io::Type> type;  // of dense weights
  ExpertStorage experts = ExpertStorage::kAsFound;
  ShardLimits limits;
  io::Path tokenizer;             // a folder, if not the source
  io::Path chat_template;         // a file, if not the tokenizer's
  io::Path base;                  // an adapter's model
  Server server = Server::kNone;  // that an adapter is for
  bool takes_any_base = false;    // for a merge
  bool quantizes = false;         // the experts, before any update
  bool vocabulary_only = false;

  // For a GGUF.
  bool keys_apart = false;  // in a first shard without tensors
  std::string model_name;
  io::Path metadata;  // JSON with general.* keys
};

}  // namespace mxfour::convert
