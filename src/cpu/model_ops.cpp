#include "cpu/model_ops.h"

#include <algorithm>

#include "core/parallel.h"
#include "cpu/alone.h"

namespace mxfour::cpu {

void run_tasks(const Tasks& tasks, Device /*device*/, const Context& context) {
  static constexpr int64_t kTogether = 8;
  const auto run = [&](const auto& step) {
    parallel_for(context.threads, ceil_div(step.tasks(), kTogether), [&](int64_t some) {
      for (int64_t i = some * kTogether; i < std::min(step.tasks(), (some + 1) * kTogether); ++i)
        step.run(Alone{}, i);
    });
  };
  std::visit(run, tasks);
}

void look_up(const LookUpProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, p.rows, [&](int64_t row) {
    const Bf16* source = p.source(row);
    std::transform(source, source + p.columns, p.out + row * p.columns,
                   [&](Bf16 value) { return to_bf16(to_float(value) * p.multiplier); });
    for (int pair = 0; pair < p.pairs; ++pair) p.write_turn(row, pair);
  });
}

void expand(const ExpandProblem& p, Device /*device*/, const Context& context) {
  constexpr int kWidth = 32;
  parallel_for(context.threads, p.tokens, [&](int64_t token) {
    for (int first = 0; first < p.columns; first += kWidth) {
      float update[kWidth] = {};
      for (int index = 0; index < p.rank; ++index) {
        const float low = p.low_at(token, first, index);
        const float* b = p.b + int64_t{index} * p.columns + first;
        for (int i = 0; i < kWidth; ++i) update[i] += low * b[i];
      }
      const int64_t at = token * p.columns + first;
      for (int i = 0; i < kWidth; ++i) p.out[at + i] = to_bf16(p.sums[at + i] + update[i]);
    }
  });
}

void join(const JoinProblem& p, Device /*device*/, const Context& context) {
  parallel_for(context.threads, int64_t{p.parts} * p.rank, [&](int64_t row) {
    for (int column = 0; column < p.inputs + p.outputs; ++column) p.write(row, column);
  });
}

void add(const AddProblem& p, Device /*device*/, const Context& context) {
  constexpr int64_t kPiece = 1 << 14;
  parallel_for(context.threads, ceil_div(p.count, kPiece), [&](int64_t piece) {
    for (int64_t i = piece * kPiece; i < std::min(p.count, (piece + 1) * kPiece); ++i) {
      const float branch = round_bf16(to_float(p.branch[i]) * p.scale);
      p.out[i] = to_bf16(p.x == nullptr ? branch : to_float(p.x[i]) + branch);
    }
  });
}

void checksum(const ChecksumProblem& p, Device /*device*/, const Context& context) {
  constexpr int64_t kPlaces = ChecksumProblem::kPieceBytes / 16;
  std::vector<std::pair<int64_t, int64_t>> pieces;  // a range, and a place in it
  for (int64_t range = 0; range < std::ssize(p.ranges); ++range) {
    const std::span<const std::byte> bytes = p.ranges[range];
    for (int64_t place = 0; place < std::ssize(bytes) / 16; place += kPlaces)
      pieces.emplace_back(range, place);
    *p.sum += ChecksumProblem::hash_of_tail(range, bytes.data(), std::ssize(bytes));
  }
  parallel_for(context.threads, std::ssize(pieces), [&](int64_t piece) {
    const auto [range, first] = pieces[piece];
    const std::span<const std::byte> bytes = p.ranges[range];
    uint64_t sum = 0;
    for (int64_t place = first; place < std::min(first + kPlaces, std::ssize(bytes) / 16);
         ++place) {
      uint64_t words[2];
      std::memcpy(words, bytes.data() + 16 * place, sizeof words);
      sum += ChecksumProblem::hash(range, place, words[0], words[1]);
    }
    std::atomic_ref(*p.sum) += sum;
  });
}

}  // namespace mxfour::cpu
