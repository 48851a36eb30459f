// Interval arithmetic, with which a kernel finds the tiles that its mask hides or shows whole.
#pragma once

namespace fc {

// Of integers, or of bools as 0 and 1. One that 32 bits cannot hold, or that may have wrapped around, is not known.
struct Range {
  i32 low = -2147483647 - 1, high = 2147483647;

  FC_FUNCTION bool is_known() const { return low != lowest<i32>(); }

  FC_FUNCTION void merge(const Range& other) {
    low = minimum(low, other.low), high = maximum(high, other.high);
  }
};

namespace range {

template <class T = i32>
FC_FUNCTION Range of(i64 low, i64 high, bool is_known = true) {
  using Narrow = typename Choose<sizeof(T) < 4, T, i32>::type;
  const bool fits = low >= lowest<Narrow>() && low > lowest<i32>() && high <= highest<Narrow>();
  return is_known && fits ? Range{i32(low), i32(high)} : Range{};
}

FC_FUNCTION Range point(i64 value) { return of(value, value); }
FC_FUNCTION Range truth(bool must, bool may) { return {must, may}; }
FC_FUNCTION bool known(Range a, Range b) { return a.is_known() && b.is_known(); }

template <class T> FC_FUNCTION Range add(Range a, Range b) { return of<T>(i64(a.low) + b.low, i64(a.high) + b.high, known(a, b)); }
template <class T> FC_FUNCTION Range sub(Range a, Range b) { return of<T>(i64(a.low) - b.high, i64(a.high) - b.low, known(a, b)); }
template <class T> FC_FUNCTION Range neg(Range a) { return sub<T>(point(0), a); }
template <class T> FC_FUNCTION Range cast(Range a) { return of<T>(a.low, a.high, a.is_known()); }
template <class T> FC_FUNCTION Range minimum(Range a, Range b) { return of<T>(fc::minimum(a.low, b.low), fc::minimum(a.high, b.high), known(a, b)); }
template <class T> FC_FUNCTION Range maximum(Range a, Range b) { return of<T>(fc::maximum(a.low, b.low), fc::maximum(a.high, b.high), known(a, b)); }
template <class T> FC_FUNCTION Range abs(Range a) { return maximum<T>(maximum<T>(a, neg<T>(a)), point(0)); }

template <class T>
FC_FUNCTION Range mul(Range a, Range b) {
  const i64 w = i64(a.low) * b.low, x = i64(a.low) * b.high, y = i64(a.high) * b.low, z = i64(a.high) * b.high;
  return of<T>(fc::minimum(fc::minimum(w, x), fc::minimum(y, z)), fc::maximum(fc::maximum(w, x), fc::maximum(y, z)), known(a, b));
}

template <class T>
FC_FUNCTION Range floor_divide(Range a, Range b) {
  if (!known(a, b) || b.low != b.high || b.low < 1) return {};
  return {fc::floor_divide(a.low, b.low), fc::floor_divide(a.high, b.low)};
}

template <class T>
FC_FUNCTION Range remainder(Range a, Range b) {
  if (!b.is_known() || b.low < 1) return {};
  const Range times = floor_divide<T>(a, b);
  return times.low == times.high ? sub<T>(a, mul<i32>(times, b)) : Range{0, b.high - 1};
}

template <class T> FC_FUNCTION Range lt(Range a, Range b) { return known(a, b) ? truth(a.high < b.low, a.low < b.high) : truth(false, true); }
template <class T> FC_FUNCTION Range logical_not(Range a) { return truth(!a.high, !a.low); }
template <class T> FC_FUNCTION Range logical_and(Range a, Range b) { return {a.low & b.low, a.high & b.high}; }
template <class T> FC_FUNCTION Range logical_or(Range a, Range b) { return {a.low | b.low, a.high | b.high}; }
template <class T> FC_FUNCTION Range gt(Range a, Range b) { return lt<T>(b, a); }
template <class T> FC_FUNCTION Range ge(Range a, Range b) { return logical_not<T>(lt<T>(a, b)); }
template <class T> FC_FUNCTION Range le(Range a, Range b) { return ge<T>(b, a); }
template <class T> FC_FUNCTION Range eq(Range a, Range b) { return logical_and<T>(le<T>(a, b), ge<T>(a, b)); }
template <class T> FC_FUNCTION Range ne(Range a, Range b) { return logical_not<T>(eq<T>(a, b)); }
template <class T> FC_FUNCTION Range logical_xor(Range a, Range b) { return ne<T>(a, b); }

template <class T>
FC_FUNCTION Range where(Range condition, Range a, Range b) {
  if (condition.low == condition.high) return condition.low ? a : b;
  return a.merge(b), a;
}

// Of the values at every `step`th place from `first` on, and at `last`.
template <class I, class Value>
FC_FUNCTION Range over(I first, I last, I step, Value value) {
  Range all = point(value(last));
#pragma unroll 8
  for (I place = first; place < last; place += step) all.merge(point(value(place)));
  return all;
}

// The whole warp must call it.
template <class I, class Value>
FC_FUNCTION Range in_warp(I first, I last, Value value) {
  Range all = over<I>(fc::minimum<I>(first + threadIdx.x % 32, last), last, 32, value);
  reduce_in_warp(all, 32);
  return all;
}

}  // namespace range
}  // namespace fc
