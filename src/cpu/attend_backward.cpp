// The attention's backward pass: all tiles are laid out, and then a task takes one. Tiles hold
// plain rows.
#include "core/parallel.h"
#include "cpu/heads.h"
#include "cpu/kernels.h"
#include "cpu/model_ops.h"

namespace mxfour::cpu {
namespace {

class Task {
 public:
  Task(const AttentionGradientProblem& problem, int64_t index)
      : p_(&problem),
        kv_head_(static_cast<int>(index / kItemTiles % problem.forward.kv_heads)),
        item_(problem.plan + index / kItemTiles / problem.forward.kv_heads),
        side_(item_ < problem.plan + problem.items[kQueries] ? kQueries : kKeys),
        number_(item_->first + static_cast<int>(index % kItemTiles)),
        text_(problem.text(side_, *item_)),
        rows_(std::min(kTileRows, text_.rows - number_ * kTileRows)) {}

  void lay_out() const {
    if (rows_ <= 0) return;
    const AttentionProblem& forward = p_->forward;
    const int64_t size = forward.size;
    const GradientTile tile = own_tile();
    std::fill_n(tile.operands, size * 2 * kTileRows, Bf16{});
    std::fill_n(tile.log_totals(), kTileRows, INFINITY);
    std::fill_n(tile.dots(), kTileRows, 0);
    for (int row = 0; row < rows_; ++row) {
      const auto [token, head] = place(row);
      float turned[kMaxHeadSize] = {};
      turn(forward, token, forward.query(token, head), p_->gain(side_), turned);
      std::transform(turned, turned + size, tile.operands + row * size, to_bf16);
      const Bf16* second =
          side_ == kQueries ? p_->grad_of_result(token, head) : forward.fresh(token, kv_head_, 1);
      std::copy_n(second, size, tile.operands + (kTileRows + row) * size);
      if (side_ == kKeys) continue;
      tile.log_totals()[row] = forward.log_total(token, head);
      tile.dots()[row] = dot(second, forward.result(token, head), forward.size);
    }
  }

  void differentiate(const Kernels& kernels) const {
    if (rows_ <= 0) return;
    const AttentionProblem& forward = p_->forward;
    const int size = forward.size;
    const GradientTile tile = own_tile();
    auto& own = *static_cast<OwnTile*>(thread_scratch(sizeof(OwnTile)));
    own.side = side_;
    own.size = size;
    own.width = text_.width;
    own.scale = forward.scale;
    for (int row = 0; row < kTileRows; ++row) {
      own.last_seen[row] = text_.last_seen(number_ * kTileRows + row);
      own.log_totals[row] = side_ == kQueries ? tile.log_totals()[row] : 0;
      own.dots[row] = tile.dots()[row];
      for (int i = 0; i < 2 * size; ++i) {
        const int which = i / size;
        own.operands[which][i % size][row] =
            to_float(tile.operands[(which * kTileRows + row) * size + i % size]);
        own.sums[which][i % size][row] = 0;
      }
    }

    const auto [first, end] = text_.meetings(number_);
    for (int other = first; other < end; ++other)
      kernels.meet(p_->tile(item_->tiles[1 - side_] + other, kv_head_), other * kTileRows, own);

    for (int row = 0; row < rows_; ++row) {
      const auto [token, head] = place(row);
      float grads[kMaxHeadSize] = {};
      for (int i = 0; i < size; ++i) grads[i] = own.sums[0][i][row] * p_->slope;
      turn_back(forward, token, forward.query(token, head), p_->gain(side_), grads,
                p_->gradient(token, head));
      for (int i = 0; side_ == kKeys && i < size; ++i)
        p_->gradient(token, head + forward.kv_heads)[i] = to_bf16(own.sums[1][i][row]);
    }
  }

 private:
  [[nodiscard]] GradientTile own_tile() const {
    return p_->tile(item_->tiles[side_] + number_, kv_head_);
  }

  [[nodiscard]] AttentionGradientProblem::Place place(int row) const {
    return p_->place(side_, *item_, kv_head_, number_ * kTileRows + row);
  }

  const AttentionGradientProblem* p_;
  int kv_head_;
  const GradientItem* item_;
  Side side_;
  int number_;
  SideOfText text_;
  int rows_;
};

}  // namespace

void attend_backward(const AttentionGradientProblem& p, Device /*device*/, const Context& context) {
  const Kernels& kernels = kernels_named(context.kernels);
  const int64_t tasks =
      int64_t{p.items[kQueries] + p.items[kKeys]} * p.forward.kv_heads * kItemTiles;
  parallel_for(context.threads, tasks, [&](int64_t task) { Task(p, task).lay_out(); });
  parallel_for(context.threads, tasks, [&](int64_t task) { Task(p, task).differentiate(kernels); });
}

}  // namespace mxfour::cpu
