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
// If it `Scans` memory key by key, and the tiles are few, several lanes share each. The keys go in chunks, of which a
// part takes every `parts`th.
template <int Size, int Chunk, bool Scans, class I, class Sight>
struct KeyTiles {
  Sight sight;
  I keys, part, parts, judged = 0;
  u32 seen = 0, whole = 0;

  FC_FUNCTION I first_of(I tile) const { return (tile / (Chunk / Size) * parts + part) * Chunk + tile % (Chunk / Size) * Size; }

  FC_FUNCTION int log2_of_lanes() const {
    int shift = 0;
    while (Scans && shift < 5 && Size >> shift > 4 && first_of(16 >> shift) >= keys) ++shift;
    return shift;
  }

  // The whole warp must call it.
  FC_FUNCTION KeyTile<I> next() {
    const int shift = log2_of_lanes(), lanes = 1 << shift, span = Size >> shift, at_once = 32 >> shift;
    for (; !seen && first_of(judged) < keys; judged += at_once) {
      const I start = first_of(judged + (threadIdx.x % 32 >> shift)), first = start + (threadIdx.x & (lanes - 1)) * span;
      const Range mask = first < keys ? sight(first, minimum<I>(first + span, keys) - 1) : Range{0, 0};
      seen = ballot(mask.high), whole = ballot(mask.low && start + Size <= keys);
    }
    if (!seen) return {};
    const int tile = lowest_one(seen) >> shift;
    const u32 own = ~0u >> (32 - lanes) << (tile << shift);
    seen &= Scans ? ~own : seen - 1;
    return {first_of(judged - at_once + tile), true, Scans ? (whole & own) != own : !(whole >> tile & 1)};
  }

  // Whether any row may see this key of the tile. The values of the others are not read, since they may be NaN.
  FC_FUNCTION bool shows(const KeyTile<I>& tile, int line) const {
    return !tile.is_partial || (tile.first + line < keys && sight(tile.first + line, tile.first + line).high);
  }
};

// Each lane has the `weight` of one key. For the keys of the lanes in `seen`, it adds that times their lines to `sums`,
// which has every 32nd column from `column` on.
template <class F, int Columns, class I, class Line>
FC_FUNCTION void add_lines(F (&sums)[Columns], u32 seen, F weight, I first_key, I column, I width, Line line) {
#pragma unroll 1
  for (; seen; seen &= seen - 1) {
    const int key = lowest_one(seen);
    const F theirs = word_by_word(weight, [=](u32 word) { return word_from_lane(word, key); });
#pragma unroll
    for (int i = 0; i < Columns; ++i)
      if (column + 32 * i < width) sums[i] += theirs * line(first_key + key, column + 32 * i);
  }
}

template <int Size, int Chunk, bool Scans, class I, class Sight>
FC_FUNCTION KeyTiles<Size, Chunk, Scans, I, Sight> key_tiles(Sight sight, I keys, I part, I parts) { return {sight, keys, part, parts}; }

}  // namespace fc
