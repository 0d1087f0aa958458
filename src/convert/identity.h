// Tells a model from another of the same shape, whatever files either is in.
#pragma once

#include "convert/model.h"

namespace mxfour::convert {

/// A hash of a few rows of every tensor, as they are once loaded: in BF16, and experts in MXFP4.
/// Training changes nearly all rows of a tensor or none, so a sample serves and costs little.
std::string identity_of(const Model& model);

/// Of a folder of any family. Empty for one of a known family that read_model() refuses.
std::string identity_of(const io::Path& folder);

/// The identity that the adapter's metadata names under "mxfour.base", or else nothing. An adapter
/// that has one was trained by mxfour, and so on packed experts.
std::string base_identity(const io::Path& adapter);

/// Throws if the adapter's metadata names another identity.
void check_base(const io::Path& adapter, const std::string& identity);

}  // namespace mxfour::convert
