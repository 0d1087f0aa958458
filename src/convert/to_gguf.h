#pragma once

#include "convert/model.h"

namespace mxfour::convert {

struct GgufOptions {
  std::string outfile;  // a file or a folder, by default the source's; "{ftype}" is filled in
  std::string outtype = "auto";
  bool pack_experts = false;
  bool vocabulary_only = false;
  std::string model_name;
  io::Path metadata;        // JSON with general.* keys
  int64_t max_bytes = 0;    // of tensors in a shard; 0 for any
  int64_t max_tensors = 0;  // likewise
};

struct Shard {
  io::Path path;
  std::string header;
  std::vector<io::Stored> tensors;  // as they will lie
  int64_t bytes = 0;
};

/// All that is known before a value is read.
struct GgufPlan {
  std::vector<View> views;  // in the order of the shards' tensors
  std::vector<Shard> shards;
};

GgufPlan plan_gguf(const io::Path& source, const GgufOptions& options, const Reporter& reporter);

/// No output appears, or replaces an earlier one, until all of them are on the disk.
void write_gguf(const GgufPlan& plan, const Reporter& reporter);

}  // namespace mxfour::convert
