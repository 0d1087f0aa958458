// What the products ask of an instruction set.
//
// It is a type that provides:
//   Element, Operand, Sums   an activation, a vector of them, and a vector of FP32 sums
//   kSteps                   vectors in a block of 32
//   kRegisters               how many vectors it can hold
//   kBytesAhead              how far ahead each stream of weights is prefetched
//   kRows, kTokens           the register tile
//   kPanelsFrom              the fewest tokens for which panels.h is faster, or kNever
//   column(i)                which of a block's columns decode() puts at position i
//   decode(tables, codes, scale, step), load(elements), dot(sums, a, b), total(sums)
// and, for the products of FP32 rows, where Operand is Sums: broadcast(x), widen(BF16s),
// store(floats, sums). It may have four_totals(sums, out), with the bits of four calls of total().
//
// Every function of the products depends on that type, which has internal linkage, so code for one
// instruction set cannot be linked into another's. For the same reason none of them uses std::.
#pragma once

namespace mxfour::cpu {

constexpr int kNever = 0;

/// Covers `count` with groups of kMost and one smaller, calling visit<size>(first) for each.
template <int kMost, class Visit>
void for_each_group(int count, const Visit& visit, int first = 0) {
  for (; first + kMost <= count; first += kMost) visit.template operator()<kMost>(first);
  if constexpr (kMost > 1) for_each_group<kMost - 1>(count, visit, first);
}

}  // namespace mxfour::cpu
