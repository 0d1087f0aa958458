// A checkpoint in the one form that conversion and comparison work on: GGUF's names and axes.
#pragma once

#include "convert/pieces.h"
#include "io/gguf.h"

namespace mxfour::convert {

enum class Role {
  kExact,  // norms, biases and routers, which always stay F32
  kDense,
  kExperts,
};

struct Model {
  std::string architecture;
  io::gguf::Keys keys;
  std::vector<View> views;
  std::vector<Role> roles;  // of each view
  int64_t vocabulary = 0;
};

/// A Hugging Face folder. Every tensor in it is checked against its config, and is used or refused.
/// Without `with_tensors`, the config alone is read.
Model read_model(const io::Path& folder, bool with_tensors, const Reporter& reporter);

/// Whether read_model() knows the family that this folder's config names.
bool is_known_model(const io::Path& folder);

/// The tokenizer.* keys, with the list of tokens filled up to `vocabulary`.
io::gguf::Keys read_tokenizer(const io::Path& folder, int64_t vocabulary, const Reporter& reporter);

}  // namespace mxfour::convert
