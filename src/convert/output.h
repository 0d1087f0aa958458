// Files that are planned to the byte before a value is read, and then written in one pass.
#pragma once

#include "convert/family.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour::convert {

/// Where a view goes.
struct Placement {
  View view;
  io::Stored tensor;
  std::optional<io::Stored> scales{};  // if `tensor` is a checkpoint's MXFP4 codes
};

struct Output {
  io::Path path;
  std::string header;  // or the whole of a file without tensors
  std::vector<Placement> placements{};
  int64_t bytes = std::ssize(header);
};

struct Plan {
  std::vector<Output> files;  // the last one's folder, which may be new, holds them all
  bool fills_folder = false;  // which must be new or empty
};

struct ShardLimits {
  int64_t bytes = 0;    // of tensors; 0 for any
  int64_t tensors = 0;  // likewise
};

/// At least one shard. A tensor beyond the limit has one to itself.
std::vector<std::vector<Named>> split(std::vector<Named> tensors, ShardLimits limits);

/// Gives a safetensors file its header, and its placements their offsets.
void lay_out_safetensors(Output& output);

/// Refuses to replace anything but a GGUF, and one that is among the `inputs`. Those count by
/// identity, not by name: a link or the Hub's cache may give one file several.
void check_destination(const Plan& plan, std::span<const io::Path> inputs);

/// No file appears, or replaces an earlier one, until all of them are on the disk. They then take
/// their names in order.
void write(const Plan& plan, const Reporter& reporter);

}  // namespace mxfour::convert
// NOLINTEND(readability-redundant-member-init)
