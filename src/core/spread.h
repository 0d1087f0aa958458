// A short row in the registers of a team of lanes: a warp, or one thread of the host.
//
// A Team has kLanes, its own `lane`, sum() over its lanes, and exchange(value, distance) with the
// lane whose number differs in that bit. Code on top of this is written once for both devices.
#pragma once

#include <cmath>

#include "format/bf16.h"

namespace mxfour {

struct alignas(8) Pair {
  float low = 0;
  float high = 0;

  static MXFOUR_INLINE Pair of(uint32_t word) { return {low_bf16(word), high_bf16(word)}; }
  static MXFOUR_INLINE Pair at(const float* row, int pair) { return load<Pair>(row, pair); }
  static MXFOUR_INLINE Pair at(const Bf16* row, int pair) { return of(load<uint32_t>(row, pair)); }

  MXFOUR_INLINE void store(float* row, int pair) const { put(row, pair, *this); }
  MXFOUR_INLINE void store(Bf16* row, int pair) const { put(row, pair, packed()); }

  [[nodiscard]] MXFOUR_INLINE uint32_t packed() const { return pack_bf16(low, high); }
  [[nodiscard]] MXFOUR_INLINE Pair rounded() const { return of(packed()); }

  MXFOUR_INLINE Pair operator+(Pair other) const { return {low + other.low, high + other.high}; }
  MXFOUR_INLINE Pair operator-(Pair other) const { return {low - other.low, high - other.high}; }
  MXFOUR_INLINE Pair operator*(Pair other) const { return {low * other.low, high * other.high}; }
  MXFOUR_INLINE Pair operator*(float factor) const { return {low * factor, high * factor}; }

  /// By the angle whose cosine and sine `turn` holds.
  [[nodiscard]] MXFOUR_INLINE Pair turned(Pair turn) const {
    return {low * turn.low - high * turn.high, high * turn.low + low * turn.high};
  }

 private:
  // A GPU makes one access of it, since rows start on 16-byte boundaries.
  template <class T>
  static MXFOUR_INLINE T load(const void* row, int64_t index) {
#ifdef __CUDA_ARCH__
    return static_cast<const T*>(row)[index];
#else
    T value;
    memcpy(&value, static_cast<const T*>(row) + index, sizeof(T));
    return value;
#endif
  }

  template <class T>
  static MXFOUR_INLINE void put(void* row, int64_t index, T value) {
#ifdef __CUDA_ARCH__
    static_cast<T*>(row)[index] = value;
#else
    memcpy(static_cast<T*>(row) + index, &value, sizeof(T));
#endif
  }
};

/// Lane l holds pairs l, l + kLanes and so on.
template <int kPairs, class Team>
class Spread {
 public:
  /// From make(pair).
  template <class Make>
  MXFOUR_INLINE Spread(Team team, const Make& make) : team_(team) {
    update([&](Pair /*unset*/, int pair) { return make(pair); });
  }

  template <class T>
  static MXFOUR_INLINE Spread at(Team team, const T* row) {
    return {team, [&](int pair) { return Pair::at(row, pair); }};
  }

  template <class T>
  MXFOUR_INLINE void store(T* row) const {
    for_each([&](Pair value, int pair) { value.store(row, pair); });
  }

  /// Calls visit(value, pair, and the same pair's value in each of `others`).
  template <class Visit, class... Others>
  MXFOUR_INLINE void for_each(const Visit& visit, const Others&... others) const {
    MXFOUR_UNROLL(kOwn)
    for (int i = 0; i < kOwn; ++i) visit(own_[i], i * Team::kLanes + team_.lane, others.own_[i]...);
  }

  /// Likewise, and keeps what it returns.
  template <class Change, class... Others>
  MXFOUR_INLINE void update(const Change& change, const Others&... others) {
    MXFOUR_UNROLL(kOwn)
    for (int i = 0; i < kOwn; ++i)
      own_[i] = change(own_[i], i * Team::kLanes + team_.lane, others.own_[i]...);
  }

  /// The same for the last kLast pairs, which count from 0.
  template <int kLast, class Change>
  MXFOUR_INLINE void update_last(const Change& change) {
    constexpr int kFirst = kOwn - kLast / Team::kLanes;
    MXFOUR_UNROLL(kOwn)
    for (int i = kFirst; i < kOwn; ++i)
      own_[i] = change(own_[i], (i - kFirst) * Team::kLanes + team_.lane);
  }

  /// Of both halves of term(value, the others' values).
  template <class Term, class... Others>
  [[nodiscard]] MXFOUR_INLINE float mean(const Term& term, const Others&... others) const {
    Pair sum;
    MXFOUR_UNROLL(kOwn)
    for (int i = 0; i < kOwn; ++i) sum = sum + term(own_[i], others.own_[i]...);
    return team_.sum(sum.low + sum.high) / (2 * kPairs);
  }

  [[nodiscard]] MXFOUR_INLINE float mean_product(const Spread& other) const {
    return mean([](Pair a, Pair b) { return a * b; }, other);
  }

  /// For each bit below kSpan, a pair becomes join(its value, its partner's, whether it has it).
  template <int kSpan, class Join>
  MXFOUR_INLINE void butterfly(const Join& join) {
    MXFOUR_UNROLL(8)
    for (int bit = 1; bit < kSpan; bit *= 2) {
      const Spread before = *this;
      MXFOUR_UNROLL(kOwn)
      for (int i = 0; i < kOwn; ++i) {
        const Pair own = before.own_[i];
        const Pair other = bit < Team::kLanes
                               ? Pair{team_.exchange(own.low, bit), team_.exchange(own.high, bit)}
                               : before.own_[i ^ bit / Team::kLanes];
        own_[i] = join(own, other, ((i * Team::kLanes + team_.lane) & bit) != 0);
      }
    }
  }

  /// In `low`, the largest magnitude of each block of kBlock values. A NaN beats every number.
  template <int kBlock>
  [[nodiscard]] MXFOUR_INLINE Spread largest() const {
    const auto larger = [](float a, float b) { return Pair{to_bits(a) > to_bits(b) ? a : b}; };
    Spread tops = *this;
    tops.update([&](Pair value, int) { return larger(fabsf(value.low), fabsf(value.high)); });
    tops.template butterfly<kBlock / 2>([&](Pair a, Pair b, bool) { return larger(a.low, b.low); });
    return tops;
  }

 private:
  static constexpr int kOwn = kPairs / Team::kLanes;

  Team team_;
  Pair own_[kOwn];
};

}  // namespace mxfour
