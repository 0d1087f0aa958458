#include "convert/output.h"

#include <algorithm>
#include <deque>

#include "core/fail.h"
#include "format/ggml.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

void write_piece(const io::OutputFile& file, const Placement& placement, Window piece) {
  const View& view = placement.view;
  const Buffer<uint8_t> bytes = view.fetch(piece);
  const int64_t first = piece.row * piece.columns;
  if (!placement.scales) {
    return file.write(placement.tensor.offset + view.type.bytes_of(first),
                      view.type.bytes_of(piece.size()), bytes.get());
  }
  const int64_t blocks = piece.size() / ggml::kBlock;
  std::vector<uint8_t> codes(blocks * mxfp4::kBlockBytes);
  std::vector<uint8_t> scales(blocks);
  for (int64_t at = 0; at < blocks; ++at)
    scales[at] =
        ggml::unpack_mxfp4(&bytes[at * ggml::kMxfp4Bytes], &codes[at * mxfp4::kBlockBytes]);
  file.write(placement.tensor.offset + first / 2, std::ssize(codes), codes.data());
  file.write(placement.scales->offset + first / ggml::kBlock, blocks, scales.data());
}

/// Where files cannot be made without a name, ours are there already, hidden.
void check_empty(const io::Path& folder, bool counts_hidden) {
  const auto counts = [&](const auto& entry) {
    return counts_hidden || !entry.path().filename().native().starts_with('.');
  };
  if (exists(folder) && (!is_directory(folder) ||
                         std::ranges::any_of(std::filesystem::directory_iterator(folder), counts)))
    fail(folder.native(), "exists, and is not an empty folder; name a new one");
}

}  // namespace

std::vector<std::vector<Named>> split(std::vector<Named> tensors, ShardLimits limits) {
  std::vector<std::vector<Named>> shards(1);
  int64_t bytes = 0;
  for (Named& tensor : tensors) {
    const bool is_full = std::ssize(shards.back()) == limits.tensors ||
                         (limits.bytes > 0 && bytes + tensor.view.bytes() > limits.bytes);
    if (is_full && !shards.back().empty()) {
      shards.emplace_back();
      bytes = 0;
    }
    bytes += tensor.view.bytes();
    shards.back().push_back(std::move(tensor));
  }
  if (shards.size() >= io::kMaxShards)
    fail("convert", "that makes ", io::kMaxShards, " shards or more");
  return shards;
}

void lay_out_safetensors(Output& output) {
  std::vector<io::Stored*> tensors;
  for (Placement& placement : output.placements) {
    tensors.push_back(&placement.tensor);
    if (placement.scales) tensors.push_back(&*placement.scales);
  }
  output.header = io::lay_out_safetensors(tensors);
  output.bytes = std::ssize(output.header);
  for (const io::Stored* tensor : tensors) output.bytes += tensor->bytes();
}

void check_destination(const Plan& plan, std::span<const io::Path> inputs) {
  if (plan.fills_folder) check_empty(io::folder_of(plan.files.back().path), true);
  for (const Output& output : plan.files) {
    if (!exists(output.path)) continue;
    if (!is_regular_file(output.path)) fail(output.path.native(), "exists, and is not a file");
    for (const io::Path& input : inputs) {
      if (exists(input) && equivalent(output.path, input))
        fail(output.path.native(), "is also an input");
    }
    const io::InputFile old(output.path);
    if (old.size() > 0 && old.read(0, std::min<int64_t>(old.size(), 4)) != "GGUF")
      fail(output.path.native(), "exists and is not a GGUF, so it is not replaced");
  }
}

void write(const Plan& plan, const Reporter& reporter) {
  const io::Path folder = io::folder_of(plan.files.back().path);
  const io::Path workplace = exists(folder) ? folder : io::folder_of(folder);
  uint64_t needed = 0;
  for (const Output& output : plan.files) needed += output.bytes;
  if (const uint64_t free = space(workplace).available; free < needed)
    fail(folder.native(), "the output needs ", needed, " bytes, and this disk has ", free, " free");

  std::deque<io::OutputFile> files;
  std::vector<View> views;
  std::vector<std::pair<const io::OutputFile*, const Placement*>> places;
  for (const Output& output : plan.files) {
    const io::OutputFile& file = files.emplace_back(output.path, workplace);
    file.resize(output.bytes);
    file.write(0, std::ssize(output.header), output.header.data());
    for (const Placement& placement : output.placements) {
      views.push_back(placement.view);
      places.emplace_back(&file, &placement);
    }
  }
  for_each_piece(views, reporter, [&](size_t index, Window piece) {
    write_piece(*places[index].first, *places[index].second, piece);
  });
  for (const io::OutputFile& file : files) file.flush();
  create_directory(folder);
  const io::FolderLock lock(folder);  // of two conversions, one ends before the other looks
  if (plan.fills_folder) check_empty(folder, false);
  for (const Output& output : plan.files) create_directory(io::folder_of(output.path));
  for (io::OutputFile& file : files) file.commit();
}

}  // namespace mxfour::convert
