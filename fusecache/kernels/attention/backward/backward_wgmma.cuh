// The gradients of attention on Hopper. A producer warpgroup finds the tiles and loads them, and two consumers have 64
// rows each. They take turns to start their scores, so that one's arithmetic hides behind the other's products.
#pragma once

#include "backward_tiles.cuh"
#include "warpgroups.cuh"

namespace fc {

// A tile of keys comes by TMA or by the whole producer's `cp.async`. Rows always do the latter.
template <class Shape>
struct WgmmaBackward : Shape {
  using T = typename Shape::T;
  static constexpr int kKeys = Shape::kTileN, kProducerRegisters = 56;
  static constexpr u32 kPartial = 1, kLast = 2;  // in a note, beside the tile's first key

  const int warp = warp_index();
  Turns turns{this->by_key(Shape::kStages)};
  Ring<1> rows{turns.start + turns.kBytes};
  Ring<Shape::kStages> keys{rows.start + rows.kBytes};

  // Threads pass words to each other in a stage, so every one of them arrives, beside their copies and `expect`.
  FC_FUNCTION WgmmaBackward() {
    if (threadIdx.x == 0) turns.open(), rows.open(128), keys.open(257, 256), fence_mbarrier_init();
    barrier();
  }

  FC_FUNCTION bool is_producer() const { return warp >= 8; }
  FC_FUNCTION static bool is_producer_thread() { return threadIdx.x == 256; }
  FC_FUNCTION static void start_producer() { setmaxnreg_dec<kProducerRegisters>(); }
  FC_FUNCTION static void start_consumer() { setmaxnreg_inc<(504 - kProducerRegisters) / 2>(); }
  FC_FUNCTION void publish_rows() { mbarrier_arrive_after_copies(rows.full(0)), rows.advance(); }

  // Once for each tile, with the bytes that TMA will bring.
  FC_FUNCTION void expect(int bytes) const {
    if (is_producer_thread()) mbarrier_arrive_expect_tx(keys.full(keys.slot), bytes);
  }

  // Rows that see nothing get their first tile all the same, so that consumers need no such case.
  template <class Tiles, class Fill>
  FC_FUNCTION void feed(Tiles& tiles, Fill fill) {
    KeyTile<i32> tile;
#pragma unroll 1
    do {
      KeyTile<i32> next = tiles.next();
      if (!next.exists && !tile.exists) next = {0, true, true};
      if (tile.exists) {
        keys.await_empty();
        fill(tile, keys.slot);
        if (is_producer_thread()) write_word(keys.note(), tile.first | tile.is_partial * kPartial | !next.exists * kLast);
        mbarrier_arrive_after_copies(keys.full(keys.slot));
        mbarrier_arrive(keys.full(keys.slot));
        keys.advance();
      }
      tile = next;
    } while (tile.exists);
  }

  template <int Length, int First>
  FC_FUNCTION void start_scores(f32 (&scores)[kKeys / 2]) const {
    const u32 own = this->row_lines(0) + warp / 4 * 64 * 128, walked = this->key_lines(keys.slot, 0);
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < Length; at += 16) {
      const u32 panel = First + at / 64, along = at % 64 * 2;
      wgmma<T, T, false, false, kKeys>(scores, own, walked, at > 0, panel * 128 * 128 + along, panel * kKeys * 128 + along);
    }
    wgmma_commit_group();
  }

  template <int Count>
  FC_FUNCTION void start_sums(f32 (&sums)[Count], u32 (&factors)[kKeys / 4], int panel) const {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      wgmma_from_registers<T, 2 * Count, kKeys * 128>(sums, factors + key / 4, this->key_lines(keys.slot, 0), (panel * kKeys + key) * 128);
  }

  template <class Weigh, class MakeFactors>
  FC_FUNCTION void run(typename Shape::Sums& sums, Weigh weigh, MakeFactors make_factors) {
    rows.template await_full<true>();
    u32 note;
#pragma unroll 1
    do {
      f32 scores[2][kKeys / 2];
      u32 slopes[kKeys / 4], weights[kKeys / 4];
      turns.await(warp / 4);
      keys.template await_full<true>();
      start_scores<Shape::kDepth, 0>(scores[0]);
      if constexpr (Shape::kSecondScores) start_scores<Shape::kWidth, Shape::kSecond>(scores[1]);
      turns.pass(warp / 4);
      note = word_from_lane(read_word(keys.note()), 0);
      const i32 first = note & ~(kPartial | kLast);
      wgmma_wait_group<Shape::kSecondScores>();
      fence_operands(scores[0]);
      weigh(scores, first, this->by_key(keys.slot));
      fence_operands(scores[0]);
      wgmma_wait_group<0>();
      if constexpr (Shape::kSecondScores) fence_operands(scores[1]);
      if (note & kLast) rows.release();
      make_factors(scores, first, this->by_key(keys.slot), note & kPartial);
      if constexpr (Shape::kFirstSums) pack_weights<T>(slopes, scores[1]), fence_operands(slopes), fence_operands(sums.first[0]);
      if constexpr (Shape::kSecondSums) pack_weights<T>(weights, scores[0]), fence_operands(weights), fence_operands(sums.second[0]);
      wgmma_fence();
      if constexpr (Shape::kFirstSums) start_sums(sums.first[0], slopes, 0);
      if constexpr (Shape::kSecondSums) start_sums(sums.second[0], weights, Shape::kSecond);
      wgmma_commit_group();
      wgmma_wait_group<0>();
      if constexpr (Shape::kFirstSums) fence_operands(sums.first[0]);
      if constexpr (Shape::kSecondSums) fence_operands(sums.second[0]);
      mbarrier_arrive(keys.empty(keys.slot));
      keys.advance();
    } while (!(note & kLast));
  }
};

}  // namespace fc
