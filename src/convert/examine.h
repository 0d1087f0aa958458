// Looking into checkpoints: a GGUF, a safetensors file, or a folder of them.
#pragma once

#include "convert/model.h"

namespace mxfour::convert {

struct Contents {
  bool is_gguf;
  io::gguf::Keys keys;
  std::vector<Named> tensors;  // NAME_blocks and NAME_scales make one
};

Contents open_contents(const io::Path& path);

/// Reads every value that can be decoded, and returns a line for each tensor with a bad one.
std::vector<std::string> find_problems(const Contents& contents, const Reporter& reporter);

struct Comparison {
  int64_t tensors;  // that both have
  std::vector<std::string> differences;
};

/// Decoded values must be equal, whatever their types; NaN equals NaN. Keys are not compared.
Comparison compare(const io::Path& first, const io::Path& second, const Reporter& reporter);

}  // namespace mxfour::convert
