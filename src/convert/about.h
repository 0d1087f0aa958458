// The general.* keys that describe a model and do not change what it computes.
#pragma once

#include "io/gguf.h"

namespace mxfour::convert {

/// A setting's name in generation_config.json, and under general.sampling.
constexpr std::pair<const char*, const char*> kSampling[] = {
    {"top_k", "top_k"}, {"temperature", "temp"}, {"top_p", "top_p"}, {"min_p", "min_p"}};

/// The licence, tags and languages in a folder's model card, and its settings for sampling.
void add_folder_keys(const io::Path& folder, io::gguf::Keys& keys);

/// A JSON object of text and lists of text.
void add_metadata(const io::Path& path, io::gguf::Keys& keys);

}  // namespace mxfour::convert
