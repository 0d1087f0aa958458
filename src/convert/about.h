// The general.* keys that describe a model and do not change what it computes.
#pragma once

#include "io/gguf.h"

namespace mxfour::convert {

/// The licence, tags and languages in a folder's model card, and its settings for sampling.
void add_folder_keys(const io::Path& folder, io::gguf::Keys& keys);

/// A JSON object of text and lists of text.
void add_metadata(const io::Path& path, io::gguf::Keys& keys);

}  // namespace mxfour::convert
