// What happens to a work item's sums.
//
// A warp holds a strip of 16 outputs. For each octet of rows, lane 4g + c has four sums: output g
// for rows 2c and 2c + 1, then output g + 8 for the same two.
#pragma once

#include "cuda/experts/bias.cuh"
#include "cuda/experts/product.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/qdq.cuh"
#include "format/arithmetic.h"

namespace mxfour::cuda {

/// A warp's part of a work item.
struct Strip {
  Run run;
  const Row* rows;  // the run's
  float gain;       // see tiles::Scaling
  int index;        // of the strip, within the matrix
  float2 bias;      // of this lane's two outputs
  bool exists;      // an item at the edge of the matrix may have spare warps
};

/// The shared memory in which GateUp finds each row's largest activation: [rows][strips of an
/// item].
template <int kOctets>
using Maxima = uint16_t[kOctets * kOctet][16];

/// Calls use(j, load(j)) for each octet of the run, with several octets' loads in flight.
template <int kOctets, int kBatch, class Load, class Use>
__device__ __forceinline__ void for_each_octet(const Strip& strip, Load load, Use use) {
#pragma unroll
  for (int first = 0; first < kOctets; first += kBatch) {
    if (first >= strip.run.octets) break;
    decltype(load(0)) loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < kOctets) loaded[i] = load(min(first + i, strip.run.octets - 1));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < kOctets && first + i < strip.run.octets) use(first + i, loaded[i]);
    }
  }
}

__device__ __forceinline__ float2 load_bias(const GateUp& e, int expert, int strip) {
  return load_gated_bias(e.bias, e.intermediate, expert, strip);
}

__device__ __forceinline__ float2 load_bias(const Scatter<false>& e, int expert, int strip) {
  return load_plain_bias(e.bias, e.columns, expert, strip);
}

template <class Backward>
__device__ __forceinline__ float2 load_bias(const Backward&, int, int) {
  return {};
}

/// The two rows that this lane has sums for.
struct alignas(16) RowPair {
  Row row[2];
};

__device__ __forceinline__ RowPair load_rows(const Strip& strip, int octet) {
  return reinterpret_cast<const RowPair*>(strip.rows)[octet * 4 + ptx::lane_id() % 4];
}

/// Writes a strip's activations to the panel and, if they will be quantised, each row's largest to
/// maxima[row][column].
template <Recipe kRecipe, int kOctets>
__device__ __forceinline__ void activate_strip(const GateUp& e, const Strip& strip,
                                               const float (&sums)[kOctets][4],
                                               Maxima<kOctets>& maxima, int column) {
  const int lane = ptx::lane_id();
  uint2* saved = reinterpret_cast<uint2*>(e.saved.matrices(strip.run, 2 * strip.index)) + lane;
  uint32_t* out = e.out.matrices(strip.run, strip.index) + lane;
  const auto load = [&](int j) {
    return weighs_activation(kRecipe) ? load_rows(strip, j) : RowPair{};
  };
  for_each_octet<kOctets, 4>(strip, load, [&](int j, const RowPair& rows) {
    const auto project = [&](int i, float b) {
      return pack_bf16(add_bias(sums[j][i] * strip.gain, b, rounds_before_bias(kRecipe)),
                       add_bias(sums[j][i + 1] * strip.gain, b, rounds_before_bias(kRecipe)));
    };
    const uint32_t gate = project(0, strip.bias.x);
    const uint32_t up = project(2, strip.bias.y);
    if (e.saved.words != nullptr) __stcs(saved + j * 32, uint2{gate, up});
    const uint32_t pair = ptx::transpose(
        pack_bf16(activate(kRecipe, low_bf16(gate), low_bf16(up), e.limit, rows.row[0].weight),
                  activate(kRecipe, high_bf16(gate), high_bf16(up), e.limit, rows.row[1].weight)));
    out[j * Panel::kMatrixWords] = pair;
    if constexpr (qdq_block(kRecipe) != 0) {
      const uint32_t largest = largest_across(largest_of(pair), 4);
      if (lane % 4 == 0) maxima[j * kOctet + lane / 4][column] = largest;
    }
  });
}

/// Quantises what this warp has just written. Reading it back from L2 is cheaper than the registers
/// that would hold it. A block of 32 is the four strips of one tile, and a block of 128 four tiles.
template <int kOctets>
__device__ __forceinline__ void quantize_strip(const GateUp& e, const Strip& strip,
                                               const Maxima<kOctets>& maxima, int column) {
  const int lane = ptx::lane_id();
  const int tile = qdq_block(e.recipe) == 32 ? column / 4 : lane % 4;
  const bool tile_exists = (strip.index - column + tile * 4) * 8 < e.out.columns;
  uint32_t* out = e.out.matrices(strip.run, strip.index) + lane;
  const auto load = [&](int j) { return out[j * Panel::kMatrixWords]; };
  for_each_octet<kOctets, kOctets>(strip, load, [&](int j, uint32_t pair) {
    const uint2 four =
        tile_exists ? *reinterpret_cast<const uint2*>(&maxima[j * kOctet + lane / 4][tile * 4])
                    : uint2{};
    const QdqScale scale(largest_across(max(largest_of(four.x), largest_of(four.y)), 4));
    out[j * Panel::kMatrixWords] = scale(pair);
  });
}

template <int kThreads, int kTiles, int kOctets>
__device__ __forceinline__ void finish(const GateUp& e, const Strip (&strips)[kTiles],
                                       const float (&sums)[kTiles][kOctets][4],
                                       Maxima<kOctets>& maxima) {
  const auto for_each_strip = [&](auto visit) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (strips[t].exists) visit(t, t * kThreads / 32 + threadIdx.x / 32);
    }
  };
  const auto activate_as = [&]<Recipe kRecipe>() {
    for_each_strip(
        [&](int t, int column) { activate_strip<kRecipe>(e, strips[t], sums[t], maxima, column); });
  };
  if (e.recipe == Recipe::kGptOss) {
    activate_as.template operator()<Recipe::kGptOss>();
  } else if (e.recipe == Recipe::kSilu) {
    activate_as.template operator()<Recipe::kSilu>();
  } else if (e.recipe == Recipe::kDeepSeekNoQdq) {
    activate_as.template operator()<Recipe::kDeepSeekNoQdq>();
  } else {
    ptx::sync_first<kThreads>();  // everyone has read the last item's maxima
    activate_as.template operator()<Recipe::kDeepSeekV4>();  // V4.1 differs only in its block
    ptx::sync_first<kThreads>();
    for_each_strip(
        [&](int t, int column) { quantize_strip<kOctets>(e, strips[t], maxima, column); });
  }
}

/// A strip of 16 activations is four groups of 8 columns in the panels: gate, up, gate, up.
template <int kOctets>
__device__ __forceinline__ void finish_strip(const GateUpGradient& e, const Strip& strip,
                                             const float (&sums)[kOctets][4]) {
  struct Inputs {
    uint2 saved[2];
    float weights[2];
  };
  const int lane = ptx::lane_id();
  const int group_words = strip.run.octets * Panel::kMatrixWords;
  const uint2* saved =
      reinterpret_cast<const uint2*>(e.saved.matrices(strip.run, 4 * strip.index)) + lane;
  uint32_t* out = e.out.matrices(strip.run, 4 * strip.index) + lane;
  const int strips = e.out.columns / 32;
  float* partials = e.partials + (int64_t{strip.run.first_octet} * strips + strip.index) * kOctet +
                    lane % 4 * 2 + lane / 16;

  const auto load = [&](int j) {
    const RowPair rows = load_rows(strip, j);
    return Inputs{{__ldcs(saved + j * 32), __ldcs(saved + j * 32 + group_words)},
                  {rows.row[0].weight, rows.row[1].weight}};
  };
  for_each_octet<kOctets, 2>(strip, load, [&](int j, const Inputs& in) {
    float dots[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [gate, up] = in.saved[half];
      float d_gate[2], d_up[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Slopes slopes =
            i == 0 ? differentiate(e.recipe, low_bf16(gate), low_bf16(up), e.limit)
                   : differentiate(e.recipe, high_bf16(gate), high_bf16(up), e.limit);
        const float gradient = sums[j][2 * half + i] * strip.gain;
        const float weighted = e.weighted ? gradient * in.weights[i] : gradient;
        dots[i] = fmaf(gradient, slopes.value, dots[i]);
        d_gate[i] = weighted * slopes.gate;
        d_up[i] = weighted * slopes.up;
      }
      out[2 * half * group_words + j * 32] = ptx::transpose(pack_bf16(d_gate[0], d_gate[1]));
      out[(2 * half + 1) * group_words + j * 32] = ptx::transpose(pack_bf16(d_up[0], d_up[1]));
    }
    if (e.partials == nullptr) return;
    // Sum over g. The first exchange leaves row 2c in the lower half of the warp and 2c + 1 in the
    // upper.
    float dot =
        (lane < 16 ? dots[0] : dots[1]) + __shfl_xor_sync(~0U, lane < 16 ? dots[1] : dots[0], 16);
    dot += __shfl_xor_sync(~0U, dot, 8);
    dot += __shfl_xor_sync(~0U, dot, 4);
    if (lane % 16 < 4) partials[j * strips * kOctet] = dot;
  });
}

template <bool kTransposed, int kOctets>
__device__ __forceinline__ void finish_strip(const Scatter<kTransposed>& e, const Strip& strip,
                                             const float (&sums)[kOctets][4]) {
  const int first = strip.index * 16;
  if (first >= e.columns) return;
  const int g = ptx::lane_id() / 4;
  const int c = ptx::lane_id() % 4;
  const auto value = [&](int j, int i, bool round_first) {
    const float sum = sums[j][i] * strip.gain;
    return kTransposed ? sum : add_bias(sum, i < 2 ? strip.bias.x : strip.bias.y, round_first);
  };

  if (e.out.data == nullptr) {
    const auto load = [&](int j) { return load_rows(strip, j); };
    for_each_octet<kOctets, 4>(strip, load, [&](int j, const RowPair& rows) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = rows.row[i % 2].slot;
        if (slot != Row::kPadding) e.wide_out[slot][first + g + i / 2 * 8] = value(j, i, false);
      }
    });
    return;
  }
  const auto load = [&](int j) { return strip.rows[j * kOctet + g].slot; };
  for_each_octet<kOctets, 8>(strip, load, [&](int j, int slot) {
    const bool round_first = e.round_before_bias;
    const uint32_t left =
        ptx::transpose(pack_bf16(value(j, 0, round_first), value(j, 1, round_first)));
    const uint32_t right =
        ptx::transpose(pack_bf16(value(j, 2, round_first), value(j, 3, round_first)));
    // Neighbours trade pairs, so that one store fills each row's whole 32-byte sector.
    const bool odd = c % 2 != 0;
    const uint32_t traded = __shfl_xor_sync(~0U, odd ? left : right, 1);
    if (slot == Row::kPadding) return;
    *reinterpret_cast<uint2*>(e.out[slot] + first + c % 2 * 8 + c / 2 * 4) =
        odd ? uint2{traded, right} : uint2{left, traded};
  });
}

/// The epilogues in which each strip stands alone.
template <int kThreads, class Epilogue, int kTiles, int kOctets>
__device__ __forceinline__ void finish(const Epilogue& e, const Strip (&strips)[kTiles],
                                       const float (&sums)[kTiles][kOctets][4], Maxima<kOctets>&) {
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (strips[t].exists) finish_strip(e, strips[t], sums[t]);
  }
}

}  // namespace mxfour::cuda
