#pragma once

namespace mxfour {

/// An expert's activation and where its values round to BF16. docs/numerics.md has the formulas.
enum class Recipe { kGptOss, kDeepSeekV4, kDeepSeekV41, kDeepSeekNoQdq, kSilu };

}  // namespace mxfour
