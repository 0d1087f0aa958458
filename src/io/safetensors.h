#pragma once

#include "io/json.h"
#include "io/stored.h"

namespace mxfour::io {

/// One file, or a folder's model.safetensors, or the shards that its index names or, with no index,
/// every model*.safetensors.
Tensors read_safetensors(const Path& path);

/// One file's, or null.
Json read_metadata(const Path& path);

/// Sets the tensors' offsets, each aligned for its type, and returns all that precedes the first.
std::string lay_out_safetensors(std::vector<Stored*> tensors);

}  // namespace mxfour::io
