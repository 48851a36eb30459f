// Finds the rows of a grouped product's tile, from where the groups end. No tile has rows of two groups.
//
// An end counts as at least the one before it and at most the number of rows, so that no offsets can lead outside.
#pragma once

namespace fc {

struct Group {
  int number, top, end;  // `top` is the tile's first row
  bool is_rest;  // the rows after the last group, whose product is 0
};

// Each lane keeps the start of a run of groups. The whole warp must make each call.
template <int TileM, class EndOf>
struct Groups {
  const EndOf end_of;
  const int count, rows, each;
  int first_row, first_tile, tiles;

  FC_FUNCTION Groups(int count, int rows, EndOf end_of) : end_of(end_of), count(count), rows(rows), each(count / 32 + 1) {
    const int first = threadIdx.x % 32 * each, last = minimum(first + each, count + 1);
    int row = 0, own_tiles = 0;
    for (int group = first; group < last; ++group) row = end_after(group, row);
    first_row = row = of_earlier_lanes(row, [](int a, int b) { return maximum(a, b); });
    for (int group = first; group < last; ++group) {
      const int end = end_after(group, row);
      own_tiles += tiles_of(end - row), row = end;
    }
    first_tile = of_earlier_lanes(own_tiles, [](int a, int b) { return a + b; });
    tiles = word_from_lane(first_tile + own_tiles, 31);
  }

  FC_FUNCTION static int tiles_of(int length) { return u32(length + TileM - 1) / TileM; }
  FC_FUNCTION int end_after(int group, int row) const { return group < count ? maximum(minimum<int>(end_of(group), rows), row) : rows; }

  template <class Combine>
  FC_FUNCTION static int of_earlier_lanes(int own, Combine combine) {
    const int lane = threadIdx.x % 32;
    int earlier = 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = shuffle(own, distance);
      if (lane & distance) earlier = combine(earlier, other);
      own = combine(own, other);
    }
    return earlier;
  }

  // For a tile below `tiles`.
  FC_FUNCTION Group find(int tile) const {
    int lane = 0;
#pragma unroll
    for (int step = 16; step; step /= 2) lane += int(word_from_lane(first_tile, lane + step)) <= tile ? step : 0;
    int row = word_from_lane(first_row, lane), rest = tile - word_from_lane(first_tile, lane);
    for (int group = lane * each;; ++group) {
      const int end = end_after(group, row);
      if (rest < tiles_of(end - row)) return {minimum(group, count - 1), row + rest * TileM, end, group == count};
      rest -= tiles_of(end - row), row = end;
    }
  }
};

template <int TileM, class EndOf>
FC_FUNCTION Groups<TileM, EndOf> groups_of(int count, int rows, EndOf end_of) { return {count, rows, end_of}; }

}  // namespace fc
