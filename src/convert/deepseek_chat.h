// DeepSeek-V4 is published with a Python encoder in place of a chat template.
#pragma once

#include "io/file.h"

namespace mxfour::convert {

/// A tokenizer without this token is not made for that format.
constexpr auto kDeepSeekUser = "<\uFF5CUser\uFF5C>";

/// The format as a template. Its fixed paragraphs for tools and for efforts are read from the
/// encoder in `folder`, which is never run. Without that, a conversation that needs one is refused.
std::string deepseek_chat_template(const io::Path& folder);

}  // namespace mxfour::convert
