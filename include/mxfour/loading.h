// Models from their files. This header needs the CMake target mxfour::loading.
#pragma once

#include <filesystem>
#include <string_view>

#include "mxfour/model.h"

namespace mxfour {

/// From the text of a config.json with all of its defaults spelled out, as transformers saves it.
/// Throws, naming the setting, for a family or a setting that Model does not implement. For
/// DeepSeek-V4, `"qdq": false` leaves out the quantisation of activations, and
/// `"is_v41_drafter": true` gives the layers of V4.1's drafter.
Architecture describe(std::string_view config);

/// A gpt-oss from a folder or a GGUF, with its experts packed and all else BF16. It owns its
/// tensors.
std::shared_ptr<const Model> load_model(const std::filesystem::path& source, Device device = {},
                                        const Threads& threads = {});

}  // namespace mxfour
