// A block lays out one tile of the backward pass, four lanes to a row.
#include "cuda/attention/head.cuh"

namespace mxfour::cuda {
namespace {

template <int kSize>
__global__ void __launch_bounds__(4 * kTileRows)
    tiles_kernel(const __grid_constant__ AttentionGradientProblem p) {
  const AttentionProblem& forward = p.forward;
  const Side side = blockIdx.x < p.items[kQueries] ? kQueries : kKeys;
  const int kv_head = blockIdx.z;
  ptx::follow_previous_kernel();
  const GradientItem& item = p.plan[blockIdx.x];
  const int number = item.first + blockIdx.y;
  const int rows = p.text(side, item).rows;
  if (number * kTileRows >= rows) return;

  const int own = threadIdx.x / 4;
  const int row = number * kTileRows + own;
  const auto [token, head] = p.place(side, item, kv_head, min(row, rows - 1));
  const GradientTile tile = p.tile(item.tiles[side] + number, kv_head);
  auto first = Head<kSize>::at(forward.query(token, head));
  auto second = Head<kSize>::at(side == kQueries ? p.grad_of_result(token, head)
                                                 : forward.fresh(token, kv_head, 1));
  const auto turns = Head<kSize>::at(forward.turns + token * kSize);
  if (side == kQueries) {
    const float log_total = forward.log_total(token, head);
    const float dot = second.dot(Head<kSize>::at(forward.result(token, head)));
    tile.log_totals()[own] = row < rows ? log_total : INFINITY;
    tile.dots()[own] = row < rows ? dot : 0;
  }
  first.turn(turns, p.gain(side), forward.eps);
  if (row >= rows) first = second = {};
  char* to = reinterpret_cast<char*>(tile.operands) + PageLayout<kSize>::key(own, 0);
  first.store(to, 128);
  second.store(to + kTileRows * kSize * 2, 128);
}

}  // namespace

void launch_gradient_tiles(const Stream& stream, const AttentionGradientProblem& p) {
  with_head_size(p.forward.size, [&]<int kSize>() {
    stream.launch(tiles_kernel<kSize>,
                  {.x = p.items[kQueries] + p.items[kKeys],
                   .y = kItemTiles,
                   .z = p.forward.kv_heads,
                   .threads = 4 * kTileRows},
                  p);
  });
}

}  // namespace mxfour::cuda
