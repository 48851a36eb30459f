// One row of attention by one warp, without tensor cores. It takes anything, and defines what NaN and infinity do.
#pragma once

#include "key_tiles.cuh"

namespace fc {

template <class F>
struct Logsumexp {
  F lse, excess;  // the second is what rounding took from the first

  FC_FUNCTION static Logsumexp of(F top, F total) {
    const F logarithm = log(total), sum = top + logarithm;
    return {sum, total == 0 ? 0 : top - sum + logarithm};
  }
};

// `score` is -inf for a hidden key. `finish` gets a column, its result and the row's logsumexp.
template <class F, class I, class Tiles, class Score, class Value, class Finish>
FC_FUNCTION void attend_row(const Tiles& all_tiles, I width, Score score, Value value, Finish finish) {
  constexpr int kColumns = 4;  // of a lane, at a time
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (I left = 0; left < width; left += 32 * kColumns) {
    F top = lowest<F>(), sums[kColumns] = {};
    Sum<F> total;
    Tiles tiles = all_tiles;
#pragma unroll 1
    for (KeyTile<I> tile; (tile = tiles.next()).exists;) {
      const F own = tile.first + lane < tiles.keys ? score(tile.first + lane) : lowest<F>();
      const u32 seen = ballot(own != lowest<F>());
      if (!seen) continue;
      Max<F> high;
      high.add(maximum(own, top));
      reduce_in_warp(high, 32);
      const F rescale = exp_of_negative(top - high.value), weight = exp_of_negative(own - high.value);
      top = high.value, total.value = total.value * rescale + weight;
      F part[kColumns] = {};
      add_lines(part, seen, weight, tile.first, left + lane, width, value);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sums[i] = sums[i] * rescale + part[i];
    }
    reduce_in_warp(total, 32);
    const F inverse = total.value == 0 ? 0 : 1 / total.value;
#pragma unroll 1
    for (I column = left + lane; column < minimum<I>(left + 32 * kColumns, width); column += 32) {
      finish(column, sums[0] * inverse, Logsumexp<F>::of(top, total.value));
#pragma unroll
      for (int i = 1; i < kColumns; ++i) sums[i - 1] = sums[i];
    }
  }
}

}  // namespace fc
