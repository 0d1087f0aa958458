// A block takes up to 8 octets of a run. Its warps take turns at 32 columns, and their sums meet in
// shared memory. Lane 4g + c loads row g of the c-th 8 columns, from the panel and from the factor
// alike, so neither needs rearranging: a sum does not care which columns share an mma.
#include "cuda/experts/factor.cuh"
#include "cuda/reduce.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kWarps = kShrinkWarps;
constexpr int kOctets = kWarps;  // each warp finishes one

template <int kSlabs>
__global__ void __launch_bounds__(kWarps * 32, kSlabs == 1 ? 2 : 1) shrink_kernel(const Shrink p) {
  ptx::follow_previous_kernel();
  const int blocks = p.low.columns / (8 * kSlabGroups * kSlabs);  // for one set of rows
  const int octet = blockIdx.x / blocks;
  const int first_slab = blockIdx.x % blocks * kSlabs;
  const Run run = load_run(p.schedule.run_of_octet + octet);  // stale past the last octet
  if (octet >= __ldcg(&p.schedule.totals->octets)) return;
  const int first = octet - run.first_octet;
  if (first % kOctets != 0) return;
  const int octets = min(kOctets, run.octets - first);
  const int warp = threadIdx.x / 32;
  const int lane = ptx::lane_id();

  // With few rows no other block brings the factor in, and each step below would wait for memory.
  for (int rank = first_slab * kSlabRanks + warp;
       octets == 1 && rank < min(p.factor.rank, (first_slab + kSlabs) * kSlabRanks);
       rank += kWarps) {
    for (int column = lane * 32; column < p.factor.side; column += 32 * 32)
      ptx::prefetch_line(p.factor.row(run.expert, rank) + column);
  }

  float sums[kSlabs][kOctets][4] = {};
  for (int group = warp * 4 + lane % 4; group < p.wide.columns / 8; group += kWarps * 4) {
    const auto* rows =
        reinterpret_cast<const uint4*>(p.wide.matrices(run, group)) + first * kOctet + lane / 4;
    if (const int ahead = group + 2 * kWarps * 4; lane < 4 && ahead < p.wide.columns / 8) {
      ptx::prefetch(p.wide.matrices(run, ahead) + first * Panel::kMatrixWords,
                    octets * Panel::kMatrixBytes);
    }
    uint4 b[kOctets];
#pragma unroll
    for (int j = 0; j < kOctets; ++j) b[j] = j < octets ? __ldcg(rows + j * kOctet) : uint4{};
#pragma unroll
    for (int s = 0; s < kSlabs; ++s)
      ShrinkingFactor(p.factor, run.expert, first_slab + s, group).multiply(b, sums[s]);
  }

#pragma unroll
  for (int s = 0; s < kSlabs; ++s) {
    if (s > 0) __syncthreads();
    const float4 total = sum_across_warps(sums[s]);
    if (warp >= octets) continue;
    const SplitPair top = split(total.x, total.y);
    const SplitPair bottom = split(total.z, total.w);
    const uint32_t groups[kSlabGroups] = {top.high, bottom.high, top.low, bottom.low};
#pragma unroll
    for (int i = 0; i < kSlabGroups; ++i) {
      uint32_t* out = p.low.matrices(run, (first_slab + s) * kSlabGroups + i);
      out[(first + warp) * Panel::kMatrixWords + lane] = ptx::transpose(groups[i]);
    }
  }
}

}  // namespace

void shrink(const Stream& stream, const Shrink& parameters) {
  const int slabs = slabs_per_block(parameters.factor.rank);
  const int blocks = parameters.low.columns / (8 * kSlabGroups * slabs);
  stream.launch(slabs == 1 ? shrink_kernel<1> : shrink_kernel<2>,
                {.x = parameters.schedule.max_octets * blocks, .threads = kWarps * 32}, parameters);
}

}  // namespace mxfour::cuda
