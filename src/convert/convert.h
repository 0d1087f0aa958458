// The converter's two jobs. Each checks all that it can from the headers, and returns a plan for
// write().
#pragma once

#include "convert/merge.h"
#include "convert/options.h"

namespace mxfour::convert {

/// A model's folder, a gpt-oss GGUF, or a PEFT adapter's folder. An adapter that lies in a model's
/// folder is merged in.
Plan plan_conversion(const io::Path& source, const Options& options, Survival& survival,
                     const Reporter& reporter);

/// Without a `model`, the adapter's own. `survival` fills as the plan is written.
Plan plan_merge(const io::Path& model, const io::Path& adapter, const Options& options,
                Survival& survival, const Reporter& reporter);

}  // namespace mxfour::convert
