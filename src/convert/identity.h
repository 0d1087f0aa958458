// Tells a model from another of the same shape, whatever files either is in.
#pragma once

#include "convert/model.h"

namespace mxfour::convert {

/// A hash of a few rows of every tensor, as they are once loaded: in BF16, and experts in MXFP4.
/// Training changes nearly all rows of a tensor or none, so a sample serves and costs little.
std::string identity_of(const Model& model);

/// Of a folder of any family. Empty for a gpt-oss or a DeepSeek-V4 that read_model() refuses.
std::string identity_of(const io::Path& folder);

/// Throws if the adapter's metadata names another identity, under "mxfour.base".
void check_base(const io::Path& adapter, const std::string& identity);

}  // namespace mxfour::convert
