// Walks the tiles of keys that some row may see.
#pragma once

#include <grid.cuh>
#include "ranges.cuh"

namespace fc {

template <class I>
struct KeyTile {
  I first = 0;
  bool exists = false, is_partial = true;  // a partial one needs the mask
};

// `sight` gives the mask's range from one key to another. Each lane judges a tile, so hidden ones cost next to nothing.
// The keys go in chunks, of which a part takes every `parts`th.
template <int Size, int Chunk, class I, class Sight>
struct KeyTiles {
  Sight sight;
  I keys, part, parts, judged = 0;
  u32 seen = 0, whole = 0;

  FC_FUNCTION I first_of(I tile) const { return (tile / (Chunk / Size) * parts + part) * Chunk + tile % (Chunk / Size) * Size; }

  // The whole warp must call it.
  FC_FUNCTION KeyTile<I> next() {
    for (; !seen && first_of(judged) < keys; judged += 32) {
      const I first = first_of(judged + threadIdx.x % 32);
      const Range mask = first < keys ? sight(first, minimum<I>(first + Size, keys) - 1) : Range{0, 0};
      seen = ballot(mask.high), whole = ballot(mask.low && first + Size <= keys);
    }
    if (!seen) return {};
    const int lane = lowest_one(seen);
    seen &= seen - 1;
    return {first_of(judged - 32 + lane), true, !(whole >> lane & 1)};
  }

  // Whether any row may see this key of the tile. The values of the others are not read, since they may be NaN.
  FC_FUNCTION bool shows(const KeyTile<I>& tile, int line) const {
    return !tile.is_partial || (tile.first + line < keys && sight(tile.first + line, tile.first + line).high);
  }
};

template <int Size, int Chunk, class I, class Sight>
FC_FUNCTION KeyTiles<Size, Chunk, I, Sight> key_tiles(Sight sight, I keys, I part, I parts) { return {sight, keys, part, parts}; }

}  // namespace fc
