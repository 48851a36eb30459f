// Attention on Hopper. A producer warpgroup finds the tiles and loads them, and two consumers have 64 rows each.
//
// A consumer multiplies one tile's keys and the tile before's values together, and does the softmax while the second
// product runs. The two take turns to start their products, so that one's softmax also hides behind the other's.
#pragma once

#include "warpgroups.cuh"

namespace fc {

// Keys and values come by TMA, or if `Copied` by the whole producer's `cp.async`. Queries always do the latter.
template <class T, int Depth, int Width, int TileN, int Stages, int QuerySlots, bool Copied>
struct WgmmaAttention {
  static constexpr int kKeyPanels = (Depth + 63) / 64, kValuePanels = (Width + 63) / 64;
  static constexpr int kQueryPanelBytes = 128 * 128, kPanelBytes = TileN * 128, kProducerRegisters = Copied && Width <= 128 ? 88 : 56;
  static constexpr int kKeysAt = QuerySlots * kKeyPanels * kQueryPanelBytes, kValuesAt = kKeysAt + Stages * kKeyPanels * kPanelBytes;
  static constexpr int kEnd = kValuesAt + Stages * kValuePanels * kPanelBytes;
  static constexpr u32 kPartial = 1, kLast = 2;  // in a note, beside the tile's first key

  const u32 memory = tile_memory();
  const int warp = warp_index();
  Turns turns{memory + kEnd};
  Ring<QuerySlots> queries{turns.start + turns.kBytes};
  Ring<Stages> keys{queries.start + queries.kBytes}, values{keys.start + keys.kBytes};

  FC_FUNCTION WgmmaAttention() {
    if (threadIdx.x == 0) {
      queries.open(128), keys.open(1 + 128 * Copied), values.open(1 + 128 * Copied);
      turns.open();
      fence_mbarrier_init();
    }
    barrier();
  }

  FC_FUNCTION int warpgroup() const { return warp / 4; }
  FC_FUNCTION int warp_row() const { return warp * 16; }
  FC_FUNCTION bool is_producer() const { return warp >= 8; }
  FC_FUNCTION bool loads_keys() const { return Copied || warp == 8; }
  FC_FUNCTION static bool is_producer_thread() { return threadIdx.x == 256; }
  FC_FUNCTION u32 query_lines(int panel) const { return memory + (queries.slot * kKeyPanels + panel) * kQueryPanelBytes; }
  FC_FUNCTION u32 key_lines(int panel) const { return memory + kKeysAt + (keys.slot * kKeyPanels + panel) * kPanelBytes; }
  FC_FUNCTION u32 value_lines(int panel) const { return memory + kValuesAt + (values.slot * kValuePanels + panel) * kPanelBytes; }

  FC_FUNCTION static void start_producer() { setmaxnreg_dec<kProducerRegisters>(); }
  FC_FUNCTION static void start_consumer() { setmaxnreg_inc<(504 - kProducerRegisters) / 2>(); }
  FC_FUNCTION void publish_queries() { mbarrier_arrive_after_copies(queries.full(queries.slot)), queries.advance(); }

  template <class Load>
  FC_FUNCTION static void fill(Ring<Stages>& ring, u32 note, int panels, Load load) {
    ring.await_empty();
    if (is_producer_thread()) {
      write_word(ring.note(), note);
      mbarrier_arrive_expect_tx(ring.full(ring.slot), Copied ? 0 : panels * kPanelBytes);
    }
    if (Copied || is_producer_thread()) load(ring.full(ring.slot));
    if constexpr (Copied) mbarrier_arrive_after_copies(ring.full(ring.slot));
    sync_warp();
    ring.advance();
  }

  // Values go a tile behind keys, as they are used. Rows that see nothing get their first tile all the same, so that
  // consumers need no such case.
  template <class Tiles, class LoadKeys, class LoadValues>
  FC_FUNCTION void feed(Tiles& tiles, LoadKeys load_keys, LoadValues load_values) {
    KeyTile<i32> before, tile;
#pragma unroll 1
    do {
      KeyTile<i32> next = tiles.next();
      if (!next.exists && !tile.exists && !before.exists) next = {tiles.first_of(0), true, true};
      const u32 note = tile.first | tile.is_partial * kPartial | !next.exists * kLast;
      if (tile.exists) fill(keys, note, kKeyPanels, [&](u32 full) { load_keys(tile, full); });
      if (before.exists) fill(values, 0, kValuePanels, [&](u32 full) { load_values(before, full); });
      before = tile, tile = next;
    } while (tile.exists || before.exists);
  }

  // Only the lane that releases the slot reads its note, since nothing orders another's read before the next write.
  FC_FUNCTION u32 await_keys() const {
    keys.template await_full<Copied>();
    return word_from_lane(threadIdx.x % 32 == 0 ? read_word(keys.note()) : 0, 0);
  }

  FC_FUNCTION void start_scores(f32 (&scores)[TileN / 2]) const {
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < Depth; depth += 16) {
      const u32 own = query_lines(0) + warpgroup() * 64 * 128, panel = depth / 64, along = depth % 64 * 2;
      wgmma<T, T, false, false, TileN>(scores, own, key_lines(0), depth > 0, panel * kQueryPanelBytes + along, panel * kPanelBytes + along);
    }
    wgmma_commit_group();
  }

  FC_FUNCTION void start_sums(f32 (&sums)[Width / 2], u32 (&weights)[TileN / 4]) const {
    values.template await_full<Copied>();
    fence_operands(sums), fence_operands(weights);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < TileN; key += 16) wgmma_from_registers<T, Width, kPanelBytes>(sums, weights + key / 4, value_lines(0), key * 128);
    wgmma_commit_group();
  }

  template <bool Folded, class Modify>
  FC_FUNCTION void attend(f32 (&sums)[Width / 2], Softmax<Folded>& softmax, Modify modify) {
    f32 scores[TileN / 2];
    u32 weights[TileN / 4];
    u32 note;
    // Gives whether there is a further tile. Its wait is a loop, past which ptxas cannot move a wait for wgmma up.
    const auto weigh = [&] {
      fence_operands(scores);
      keys.release();
      modify(scores, note & ~(kPartial | kLast), note & kPartial);
      softmax.add(scores);
      fence_operands(scores);
      if (note & kLast) return false;
      note = await_keys();
      return true;
    };
    queries.template await_full<true>();
    note = await_keys();
    start_scores(scores);
    wgmma_wait_group<0>();
    bool goes_on = weigh();
    pack_weights<T>(weights, scores);
#pragma unroll 1
    while (goes_on) {
      turns.await(warpgroup());
      start_scores(scores);
      start_sums(sums, weights);
      turns.pass(warpgroup());
      wgmma_wait_group<1>();
      goes_on = weigh();
      wgmma_wait_group<0>();
      fence_operands(sums);
      values.release();
      pack_weights<T>(weights, scores);
      softmax.rescale_sums(sums);
    }
    queries.release();
    start_sums(sums, weights);
    wgmma_wait_group<0>();
    fence_operands(sums);
    values.release();
  }
};

}  // namespace fc
