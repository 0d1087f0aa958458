// Lays out tensors that have their types already, with all that goes beside them.
#pragma once

#include "convert/adapter.h"
#include "convert/options.h"

namespace mxfour::convert {

/// `dense` is the type that the file is said to have, if nothing in it is packed.
Plan plan_gguf(const Model& model, const io::Path& path, const io::Type& dense,
               const Options& options, const Reporter& reporter);

Plan plan_gguf(const Adapter& adapter, const Model& base, const io::Path& path,
               const io::Type& type, const Options& options);

/// A Hugging Face folder, which must be new or empty.
Plan plan_folder(const Model& model, const io::Path& folder, const Options& options,
                 const Reporter& reporter);

/// An adapter's folder, likewise, for `options.server`.
Plan plan_for_server(const Adapter& adapter, const Model& base, const io::Path& folder,
                     const Options& options, const Reporter& reporter);

}  // namespace mxfour::convert
