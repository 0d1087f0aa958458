// Projections whose weights are BF16, FP32 or FP8, read where they lie.
#pragma once

#include <optional>
#include <span>

#include "mxfour/context.h"
#include "mxfour/tensor.h"

// NOLINTBEGIN(readability-redundant-member-init): `{}` lets a caller omit a field with no warning
namespace mxfour {

/// G matrices of N outputs and K inputs; a plain weight has G = 1.
///
/// In `values` and in every input, rows are contiguous and start on 16-byte boundaries, and their
/// memory reaches to the next such boundary.
struct DenseWeight {
  /// [G, N, K]: BF16, FP32, or uint8 that holds E4M3 codes other than NaN's.
  Tensor values;

  /// For FP8, a multiplier for each block of `block` x `block` (32 or 128): FP32, or uint8 that
  /// holds E8M0. Contiguous [G, N', ceil(K / block)], with N' at least ceil(N / block).
  std::optional<Tensor> scales{};
  int block = 0;

  /// What compress() made of this weight, or of one that begins with the same rows. A GPU reads it
  /// instead where that is faster, with the same result.
  std::optional<Tensor> compressed{};
};

/// out [T, G, N] = x W^T + bias + addend, summed in FP32 and rounded once.
struct Projection {
  DenseWeight weight;
  Tensor out;                      ///< BF16 or FP32, with contiguous rows
  std::optional<Tensor> bias{};    ///< BF16 or FP32 [G, N], contiguous
  std::optional<Tensor> addend{};  ///< FP32 [T, G, N], contiguous: an adapter's term, for one
};

struct DenseOptions {
  /// A row has the same bits in any batch. Otherwise the split of K may follow the batch's size.
  bool invariant = true;

  /// 32, 64 or 128 to pass `x` through qdq() first.
  int qdq_block = 0;

  /// A second projection is summed in the first one's order, so they always share a launch.
  /// Otherwise it has the bits that it has alone.
  bool second_rides = false;
};

/// Scratch for `tokens` rows of G x K inputs.
int64_t dense_workspace_bytes(const DenseWeight& weight, int64_t tokens, DenseOptions options);

/// One or two projections of BF16 `x` [T, G, K], in one launch. Two must have weights of one kind.
/// No output may overlap `x`.
void dense_forward(std::span<const Projection> projections, const Tensor& x, DenseOptions options,
                   const Context& context);

/// At most 256 MiB on a GPU, for a transposed part of the weight.
int64_t dense_backward_workspace_bytes(const DenseWeight& weight, int64_t tokens);

/// grad_x [T, G, K] = grad_out [T, G, N] W, from BF16 to BF16 or FP32.
void dense_backward(const DenseWeight& weight, const Tensor& grad_out, const Tensor& grad_x,
                    bool invariant, const Context& context);

/// 12.2 bits a weight, with N rounded up to 64 and K to 128.
int64_t compressed_bytes(int64_t rows, int64_t columns);

/// Writes contiguous BF16 `values` [N, K] without loss to uint8 `compressed` [compressed_bytes()],
/// both on the host. Returns false if their exponents vary too much, as in a sparse matrix.
bool compress(const Tensor& values, const Tensor& compressed, const Threads& threads = {});

}  // namespace mxfour
// NOLINTEND(readability-redundant-member-init)
