// A checkpoint in the one form that conversion and comparison work on: GGUF's names and axes.
#pragma once

#include "convert/family.h"

namespace mxfour::convert {

struct Model {
  io::Path source;
  const Family* family;
  std::shared_ptr<const Config> config;
  std::optional<io::gguf::Keys> keys;  // if the source is a GGUF
  std::vector<Tensor> tensors;
  std::vector<io::Path> inputs;  // which no output may replace
  // NOLINTBEGIN(readability-redundant-member-init)
  io::Path adapter{};            // that is merged in, if any
  std::vector<Named> drafter{};  // which only a folder has a place for
  // NOLINTEND(readability-redundant-member-init)
};

/// A folder or a GGUF. Every tensor in it is checked against its config, and is used or refused.
/// Without `with_tensors`, a folder's config alone is read.
Model read_model(const io::Path& source, bool with_tensors, const Reporter& reporter);

/// As `mxfour.load` packs experts: from BF16.
View as_packed(const View& view);

/// Leaves out a head that is the embedding, in a family whose readers do without it.
void drop_tied_head(Model& model);

/// Its rows as a GGUF has them. `view` may also be the second factor of its update.
View in_gguf_order(const Spec& spec, const View& view);

/// All that its GGUF holds.
std::vector<Named> gguf_tensors(const Model& model);

bool is_gguf(const io::Path& path);

/// Whether this is a folder whose config names a family that read_model() knows.
bool is_known_model(const io::Path& folder);

/// The folder's own name or, in the Hub's cache, the model's.
std::string name_of(const io::Path& source);

}  // namespace mxfour::convert
