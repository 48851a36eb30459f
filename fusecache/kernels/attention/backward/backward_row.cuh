// One row of a gradient of attention by one warp, without tensor cores.
#pragma once

#include "key_tiles.cuh"

namespace fc {

// The sum over the keys of `factor` times `walked`. A factor of 0 hides a NaN. `finish` gets a column and its sum.
template <class F, class I, class Tiles, class Factor, class Walked, class Finish>
FC_FUNCTION void sum_row(const Tiles& all_tiles, I width, Factor factor, Walked walked, Finish finish) {
  constexpr int kColumns = 4;  // of a lane, at a time
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (I left = 0; left < width; left += 32 * kColumns) {
    F sums[kColumns] = {};
    Tiles tiles = all_tiles;
#pragma unroll 1
    for (KeyTile<I> tile; (tile = tiles.next()).exists;) {
      const F own = tile.first + lane < tiles.keys ? factor(tile.first + lane) : 0;
      F part[kColumns] = {};
      add_lines(part, ballot(own != 0), own, tile.first, left + lane, width, walked);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sums[i] += part[i];
      // After an overflow in f16 every row comes here, and must not take long.
      bool has_number = false;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) has_number |= left + 32 * i + lane < width && sums[i] == sums[i];
      if (!ballot(has_number)) break;
    }
#pragma unroll 1
    for (I column = left + lane; column < minimum<I>(left + 32 * kColumns, width); column += 32) {
      finish(column, sums[0]);
#pragma unroll
      for (int i = 1; i < kColumns; ++i) sums[i - 1] = sums[i];
    }
  }
}

}  // namespace fc
