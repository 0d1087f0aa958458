#pragma once

#include "io/stored.h"

namespace mxfour::io {

/// One file, or a folder's model.safetensors, or the shards that its index names.
Tensors read_safetensors(const Path& path);

}  // namespace mxfour::io
