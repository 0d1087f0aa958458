#pragma once

#include <cstdint>
#include <string_view>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

namespace mxfour {

/// How the bytes of a prepared matrix are ordered.
enum class Layout {
  kRows,   ///< What the CPU kernels read.
  kTiles,  ///< What the CUDA kernels read.
};

/// An MXFP4 matrix of `rows` outputs and `columns` inputs, both multiples of 32.
struct MatrixShape {
  int64_t rows = 0;
  int64_t columns = 0;
  bool gated = false;  ///< Even rows belong to the gate projection and odd rows to up.
};

/// Prepared matrices of one shape, in the layout of their device.
struct Weights {
  Tensor data;  ///< uint8 [matrices, prepared_bytes(shape, layout)]
  MatrixShape shape;
};

int64_t prepared_bytes(const MatrixShape& shape, Layout layout);

/// Throws, naming `name` and the block, if a scale byte is 255 or a value overflows BF16.
/// `codes` [N, K/2] and `scales` [N, K/32] are on the host.
void validate(std::string_view name, const Tensor& codes, const Tensor& scales);

/// Validates one matrix and writes it to `prepared` [prepared_bytes()]. Everything is on the host:
/// the caller uploads the result.
void prepare(std::string_view name, const Tensor& codes, const Tensor& scales, bool gated,
             Layout layout, const Tensor& prepared, const Threads& threads = {});

/// The inverse of prepare(), byte for byte. It also reads what any earlier release prepared.
void restore(const Tensor& prepared, bool gated, Layout layout, const Tensor& codes,
             const Tensor& scales, const Threads& threads = {});

}  // namespace mxfour
