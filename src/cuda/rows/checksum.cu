// A block hashes one piece of one range.
#include <algorithm>

#include "cuda/ptx/barrier.cuh"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRanges = 128;  // in one launch
constexpr int64_t kPlaces = ChecksumProblem::kPieceBytes / 16;

struct Unaligned {
  uint8_t bytes[16];
};

struct Parameters {
  struct Range {
    const std::byte* data;
    int64_t bytes;
    int64_t first_block;
  } ranges[kRanges];
  int count;
  int first_range;
  unsigned long long* sum;
};

__global__ void __launch_bounds__(kThreads) checksum_kernel(const __grid_constant__ Parameters p) {
  int index = 0;
  for (int count = p.count; count > 1; count -= count / 2)
    index += p.ranges[index + count / 2].first_block <= blockIdx.x ? count / 2 : 0;
  const auto [data, bytes, first_block] = p.ranges[index];
  const int64_t first = (blockIdx.x - first_block) * kPlaces;
  const int64_t end = min(first + kPlaces, bytes / 16);
  ptx::follow_previous_kernel();
  uint64_t sum = 0;
  if (first == 0 && threadIdx.x == 0)
    sum = ChecksumProblem::hash_of_tail(p.first_range + index, data, bytes);
  const auto add = [&]<class Words>(const Words* from) {
#pragma unroll 8
    for (int64_t place = first + threadIdx.x; place < end; place += kThreads) {
      const Words loaded = from[place];
      uint64_t words[2];
      memcpy(words, &loaded, sizeof words);
      sum += ChecksumProblem::hash(p.first_range + index, place, words[0], words[1]);
    }
  };
  if (reinterpret_cast<uintptr_t>(data) % 16 == 0) {
    add(reinterpret_cast<const uint4*>(data));
  } else {
    add(reinterpret_cast<const Unaligned*>(data));
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(p.sum, sum);
}

}  // namespace

void checksum(const ChecksumProblem& problem, Device device, const Context& context) {
  const Stream stream(device, context);
  const auto total = static_cast<int>(problem.ranges.size());
  for (int first = 0; first < total; first += kRanges) {
    Parameters p{{},
                 std::min(kRanges, total - first),
                 first,
                 reinterpret_cast<unsigned long long*>(problem.sum)};
    int64_t blocks = 0;
    for (int i = 0; i < p.count; ++i) {
      const std::span<const std::byte> range = problem.ranges[first + i];
      p.ranges[i] = {range.data(), std::ssize(range), blocks};
      blocks += std::ssize(range) / ChecksumProblem::kPieceBytes + 1;
    }
    stream.launch(checksum_kernel, {.x = blocks, .threads = kThreads}, p);
  }
}

}  // namespace mxfour::cuda
