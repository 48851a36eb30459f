// The gradients of attention on the tensor cores of sm_80 and later. One stage fills while the warps multiply the other.
#pragma once

#include "backward_tiles.cuh"

namespace fc {

template <class Shape>
struct MmaBackward : Shape {
  using T = typename Shape::T;
  static constexpr int kKeys = Shape::kTileN;

  template <int Length>
  FC_FUNCTION void multiply(f32 (&scores)[kKeys / 2], int stage, int panel) const {
#pragma unroll
    for (int at = 0; at < Length; at += 16) {
      u32 rows[4];
      load_square<false>(rows, this->row_lines(panel + at / 64), threadIdx.x / 32 * 16, at);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        u32 keys[4];
        load_square<false>(keys, this->key_lines(stage, panel + at / 64), key, at);
        mma_sync<T>(scores + key / 2, rows, keys[0], keys[2]);
        mma_sync<T>(scores + key / 2 + 4, rows, keys[1], keys[3]);
      }
    }
  }

  template <int Count>
  FC_FUNCTION void add(f32 (&sums)[Count], const f32 (&factors)[kKeys / 2], int stage, int panel) const {
    add_weighted_lines<T>(sums, factors, 0, [&](int own) { return this->key_lines(stage, panel + own); });
  }

  template <class Tiles, class Fill, class Weigh, class MakeFactors>
  FC_FUNCTION void run(typename Shape::Sums& sums, Tiles& tiles, Fill fill, Weigh weigh, MakeFactors make_factors) const {
    KeyTile<i32> tile;
    int stage = 0;
#pragma unroll 1
    do {
      const KeyTile<i32> next = tiles.next();
      cp_async_wait_all();
      barrier();  // and so every warp is done with the stage that is filled next
      if (next.exists) fill(next, !stage);
      if (tile.exists) {
        f32 scores[2][kKeys / 2] = {};
        multiply<Shape::kDepth>(scores[0], stage, 0);
        weigh(scores, tile.first, this->by_key(stage));
        if constexpr (Shape::kSecondScores) multiply<Shape::kWidth>(scores[1], stage, Shape::kSecond);
        make_factors(scores, tile.first, this->by_key(stage), tile.is_partial);
        if constexpr (Shape::kFirstSums) add(sums.first[0], scores[1], stage, 0);
        if constexpr (Shape::kSecondSums) add(sums.second[0], scores[0], stage, Shape::kSecond);
      }
      tile = next, stage = !stage;
    } while (tile.exists);
  }
};

}  // namespace fc
