// What comes before the attention proper. The first blocks take a compressor's piece each, with a
// thread for each channel. In the others a warp takes one head.
#include "core/sparse/store.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/reduce.cuh"
#include "cuda/sparse/sparse.h"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = sparse::kMaxSize;
constexpr int kWarps = kThreads / 32;

struct Parameters : sparse::Problem {
  int pooling_blocks;
  bool runs_ahead;
};

struct Pooling {
  sparse::Piece piece;
  int side;
  bool has_channel;

  __device__ __forceinline__ explicit Pooling(const Parameters& p)
      : piece(p.piece(blockIdx.x >> (p.halves() - 1))),
        side(blockIdx.x & (p.halves() - 1)),
        has_channel(piece.count > 0 && threadIdx.x < (side == 0 ? p.shape.size : kIndexSize)) {}
};

__global__ void __launch_bounds__(kThreads) end_pages_kernel(const __grid_constant__ Parameters p) {
  ptx::follow_previous_kernel();
  const auto [piece, side, has_channel] = Pooling(p);
  if (has_channel) sparse::Channel(p, piece, side, threadIdx.x).end_page();
}

template <int kSize>
__global__ void __launch_bounds__(kThreads, 2) store_kernel(const __grid_constant__ Parameters p) {
  __shared__ __align__(16) float pooled[sparse::kPageEntries][kSize];
  const sparse::Heads<kSize, Warp> heads(p, {});
  const int warp = threadIdx.x / 32;
  if (p.runs_ahead) ptx::start_next_kernel();
  ptx::follow_previous_kernel();
  if (blockIdx.x >= p.pooling_blocks) {
    const int64_t task = int64_t{blockIdx.x - p.pooling_blocks} * kWarps + warp;
    const int each = heads.of_a_token(p);
    if (task < int64_t{p.sizes.tokens} * each) heads.prepare(task / each, task % each);
    return;
  }
  const auto [piece, side, has_channel] = Pooling(p);
  if (has_channel) {
    sparse::Channel(p, piece, side, threadIdx.x).pool([&](int place, float value) {
      pooled[place][threadIdx.x] = value;
    });
  }
  __syncthreads();
  if (piece.count > 0 && warp < sparse::kPageEntries)
    heads.store_entry(piece, side, warp, pooled[warp]);
}

}  // namespace

void sparse_store(const sparse::Problem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const int pooling = problem.ratio == 0 ? 0 : problem.sizes.pieces * problem.halves();
  const Parameters p{problem, pooling, stream.runs_ahead()};
  if (pooling > 0 && p.sizes.has_chunks)
    stream.launch(end_pages_kernel, {.x = pooling, .threads = kThreads}, p);
  with_size(p, [&]<int kSize>() {
    const int64_t heads = int64_t{p.sizes.tokens} * sparse::Heads<kSize, Warp>::of_a_token(p);
    stream.launch(store_kernel<kSize>,
                  {.x = pooling + ceil_div(heads, kWarps), .threads = kThreads}, p);
  });
}

}  // namespace mxfour::cuda
