// The strip kernel: a block for each strip, and in it a warp for each segment. Every warp keeps its
// own copies in flight, so nothing waits for anything else until the sums are added.
#include "core/fail.h"
#include "cuda/dense/dense.h"
#include "cuda/dense/multiply.cuh"
#include "cuda/dense/sink.cuh"

namespace mxfour::cuda {
namespace {

/// A lane's share of copying some rows into panels.
template <int kRows, int kPanels, bool kReused>
class RowCopier {
 public:
  /// Rows from `rows` on are left alone: they reach only sums that nobody reads.
  __device__ __forceinline__ RowCopier(const char* first, int64_t stride, int rows, int row_bytes)
      : first_(first),
        from_(first + ptx::lane_id() / 8 * stride + ptx::lane_id() % 8 * 16),
        stride_(stride),
        rows_(rows - ptx::lane_id() / 8),
        row_bytes_(row_bytes - ptx::lane_id() % 8 * 16) {}

  /// Only the last chunk of a row can be short.
  template <bool kIsWhole>
  __device__ __forceinline__ void copy(uint32_t to, int chunk) const {
    const uint32_t own = swizzled(to, ptx::lane_id() / 8, ptx::lane_id() % 8 * 16);
#pragma unroll
    for (int row = 0; row < kRows; row += 4) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int bytes =
            kIsWhole ? 16 : max(0, min(16, row_bytes_ - (chunk * kPanels + panel) * 128));
        if (row >= rows_) continue;
        const char* from = from_ + row * stride_ + chunk * kPanels * 128 + panel * 128;
        ptx::copy_own<kReused>((own ^ row % 8 * 16) + (panel * kRows + row) * 128,
                               bytes > 0 ? from : first_, bytes);
      }
    }
  }

  __device__ __forceinline__ void prefetch(int chunk) const {
    const int row = ptx::lane_id() % 8 / kPanels * 4;
    const int offset = (chunk * kPanels + ptx::lane_id() % kPanels) * 128;
    if (row < min(kRows, rows_) && offset < row_bytes_)
      ptx::prefetch_line(from_ + row * stride_ + offset);
  }

 private:
  const char* first_;  // a harmless address, for copies of nothing
  const char* from_;
  int64_t stride_;
  int rows_;
  int row_bytes_;
};

class CellCopier {
 public:
  __device__ __forceinline__ CellCopier(const uint8_t* matrix, int strip, int chunks)
      : first_(matrix + compressed::pair_offset(strip, 0, chunks)) {}

  template <bool kIsWhole>
  __device__ __forceinline__ void copy(uint32_t to, int chunk) const {
#pragma unroll
    for (int first = 0; first < kBytes; first += 512) {
      const int at = first + ptx::lane_id() * 16;
      if (at < kBytes) ptx::copy_own<false>(to + at, pair(chunk) + at, 16);
    }
  }

  __device__ __forceinline__ void prefetch(int chunk) const {
    if (ptx::lane_id() * 128 < kBytes) ptx::prefetch_line(pair(chunk) + ptx::lane_id() * 128);
  }

 private:
  static constexpr int kBytes = compressed::kPairBytes;

  __device__ __forceinline__ const uint8_t* pair(int chunk) const {
    return first_ + chunk * (compressed::kStrips * kBytes);
  }

  const uint8_t* first_;
};

template <DenseFormat kFormat>
__device__ __forceinline__ auto weight_copier(const DenseParameters& p, const Strip& strip) {
  constexpr Geometry kShape = geometry_of(kFormat, 1);
  const DenseMatrix& weight = strip.part.weight;
  if constexpr (kFormat == DenseFormat::kCompressed) {
    return CellCopier(weight.compressed, strip.first_row / kShape.rows, p.chunks);
  } else {
    return RowCopier<kShape.rows, kShape.panels, false>(
        weight.values.row(strip.group, strip.first_row), weight.values.row_stride,
        weight.rows - strip.first_row, p.problem.columns * element_bytes(kFormat));
  }
}

template <DenseFormat kFormat, int kOctets>
__global__ void __launch_bounds__(32 * kMaxSegments)
    strip_kernel(const __grid_constant__ DenseParameters p) {
  constexpr Geometry kShape = geometry_of(kFormat, kOctets);
  using Stage = cuda::Stage<kFormat, 1, kOctets>;
  constexpr int kStages = kStripStages;
  constexpr int kStageBytes = kShape.stage_bytes(1);
  extern __shared__ __align__(1024) char memory[];
  const DenseProblem& problem = p.problem;
  const int segment = ptx::uniform(threadIdx.x / 32);
  const int first = p.start_of(segment, kShape.depth);
  const int last = p.start_of(segment + 1, kShape.depth);
  const Items::Place place = p.items.at(blockIdx.x);
  const Strip strip{problem.parts[place.part], place.group, place.tile * kShape.rows,
                    place.batch * kOctets * kOctet};
  const auto ring_of = [&](int warp) { return memory + warp * kStages * kStageBytes; };
  const uint32_t ring = ptx::uniform(ptx::shared_address(ring_of(segment)));

  if (p.runs_ahead) ptx::start_next_kernel();

  // Fill the ring.
  const auto weights = weight_copier<kFormat>(p, strip);
  const RowCopier<kOctets * kOctet, kShape.x_panels(), true> x(
      problem.x.row(strip.group, strip.first_token), problem.x.row_stride,
      problem.tokens - strip.first_token, problem.columns * sizeof(Bf16));
  const auto fetch = [&](int chunk, int stage) {
    const auto copy = [&]<bool kIsWhole>() {
      const uint32_t to = ring + stage * kStageBytes;
      weights.template copy<kIsWhole>(Stage{to, 0}.weights(0), chunk);
      x.template copy<kIsWhole>(to, chunk);
    };
    if (chunk < min(last, problem.columns / kShape.depth)) {
      copy.template operator()<true>();
    } else if (chunk < last) {
      copy.template operator()<false>();
    }
    ptx::close_group();
  };
  if (p.prefetches) {
    for (int chunk = first; chunk < min(last, first + 2 * kStages); ++chunk)
      weights.prefetch(chunk);
  }
  ptx::follow_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(first + stage, stage);

  // Multiply.
  const Sink<kShape.rows, kOctets> sink(p, strip, bias_of(strip));
  Decoder<kFormat> decoder(strip, first);
  float sums[kOctets][4] = {};
#pragma unroll 1
  for (int chunk = first, stage = 0; chunk < last; ++chunk) {
    decoder.begin(chunk);
    ptx::wait_for_groups<kStages - 1>();
    __syncwarp();
    Stage{ring + stage * kStageBytes, 0}.multiply(decoder, sums);
    __syncwarp();
    fetch(chunk + kStages, stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  decoder.finish(sums);

  // Add the segments in order.
  const auto sums_of = [&](int warp, int octet) -> float4& {
    return reinterpret_cast<float4*>(ring_of(warp))[octet * 32 + ptx::lane_id()];
  };
#pragma unroll
  for (int j = 0; j < kOctets; ++j) sums_of(segment, j) = four_of(sums[j]);
  __syncthreads();
#pragma unroll 1
  for (int j = segment; j < kOctets; j += p.segments) {
    float4 total{};
#pragma unroll
    for (int warp = 0; warp < kMaxSegments; ++warp)
      total += warp < p.segments ? sums_of(warp, j) : float4{};
    sink.template store<1>(j, 0, {total});
  }
}

}  // namespace

void launch_strips(const Stream& stream, const DenseLaunch& launch, const DenseProblem& problem) {
  using enum DenseFormat;
  const bool found = dispatch<kBf16, kF32, kFp8, kCompressed>(
      launch.format, [&]<auto kFormat>() {
        return dispatch<1, 2, 4>(launch.octets, [&]<int kOctets>() {
          stream.launch(strip_kernel<kFormat, kOctets>,
                        {.x = launch.clusters,
                         .threads = 32 * launch.segments,
                         .shared_bytes = launch.shared_bytes},
                        DenseParameters::of(problem, launch, stream));
          return true;
        });
      });
  if (!found) fail("linear", "the planned kernel does not exist");
}

}  // namespace mxfour::cuda
