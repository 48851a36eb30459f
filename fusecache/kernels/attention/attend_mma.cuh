// Attention on the tensor cores of sm_80 and later. Warps share a tile's rows, or where it has only 16, its keys.
#pragma once

#include "attention_tiles.cuh"

namespace fc {

// `Ahead` is 1 where an operand is fetched into registers, a turn before it goes to shared memory.
template <class T, int Depth, int Width, int TileM, int TileN, int Stages, int Ahead>
struct MmaAttention {
  static constexpr int kAcross = TileM == 16 ? TileN / 16 : 1, kKeys = TileN / kAcross;
  static constexpr int kKeyPanels = (Depth + 63) / 64, kPanels = kKeyPanels + (Width + 63) / 64;

  KeyTile<i32> queue[Stages + Ahead];  // from the one to multiply, to the one to fetch
  int filled = 0;

  FC_FUNCTION static int warp_row() { return kAcross == 1 ? threadIdx.x / 32 * 16 : 0; }
  FC_FUNCTION static int warp_key() { return kAcross == 1 ? 0 : threadIdx.x / 32 * 16; }
  FC_FUNCTION static u32 query_lines(int panel) { return tile_memory() + panel * TileM * 128; }
  FC_FUNCTION static u32 lines(int stage, int panel) { return query_lines(kKeyPanels) + (stage * kPanels + panel) * TileN * 128; }

  FC_FUNCTION const KeyTile<i32>& present() const { return queue[0]; }
  FC_FUNCTION const KeyTile<i32>& to_fill() const { return queue[Stages - 1]; }
  FC_FUNCTION const KeyTile<i32>& to_fetch() const { return queue[Stages + Ahead - 1]; }
  FC_FUNCTION u32 lines_to_fill(int panel) const { return lines(filled, panel); }
  FC_FUNCTION u32 present_lines(int panel) const { return lines(filled + 1 == Stages ? 0 : filled + 1, panel); }

  // Starts a turn, in which one stage is filled and another multiplied. False once no tile is left.
  FC_FUNCTION bool advance(const KeyTile<i32>& next) {
    bool has_tiles = next.exists;
#pragma unroll
    for (int i = 1; i < Stages + Ahead; ++i) queue[i - 1] = queue[i], has_tiles |= queue[i].exists;
    queue[Stages + Ahead - 1] = next;
    filled = filled + 1 == Stages ? 0 : filled + 1;
    cp_async_wait_group<Stages - 2>();
    barrier();  // and so every warp is done with the stage that is filled next
    return has_tiles;
  }

  template <bool Transposed>
  FC_FUNCTION static void load_square(u32 (&words)[4], u32 panel, int line, int column) {
    ldmatrix<Transposed>(words, panel + swizzled(line + threadIdx.x % 16, column % 64 + threadIdx.x / 16 % 2 * 8));
  }

  FC_FUNCTION void multiply_keys(f32 (&scores)[kKeys / 2]) const {
#pragma unroll
    for (int depth = 0; depth < Depth; depth += 16) {
      u32 queries[4];
      load_square<false>(queries, query_lines(depth / 64), warp_row(), depth);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        u32 keys[4];
        load_square<false>(keys, present_lines(depth / 64), warp_key() + key, depth);
        mma_sync<T>(scores + key / 2, queries, keys[0], keys[2]);
        mma_sync<T>(scores + key / 2 + 4, queries, keys[1], keys[3]);
      }
    }
  }

  FC_FUNCTION void add_values(f32 (&sums)[Width / 2], const f32 (&weights)[kKeys / 2]) const {
    u32 words[kKeys / 4];
    pack_weights<T>(words, weights);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const u32 left[] = {words[key / 4], words[key / 4 + 1], words[key / 4 + 2], words[key / 4 + 3]};
#pragma unroll
      for (int column = 0; column < Width; column += 16) {
        u32 values[4];
        load_square<true>(values, present_lines(kKeyPanels + column / 64), warp_key() + key, column);
        mma_sync<T>(sums + column / 2, left, values[0], values[1]);
        mma_sync<T>(sums + column / 2 + 4, left, values[2], values[3]);
      }
    }
  }

  template <bool Folded, class Modify>
  FC_FUNCTION void attend(f32 (&sums)[Width / 2], Softmax<Folded>& softmax, Modify modify) const {
    cp_async_commit_group();
    if (!present().exists) return;
    f32 scores[kKeys / 2] = {};
    multiply_keys(scores);
    modify(scores, present().first + warp_key(), present().is_partial);
    softmax.add(scores);
    if (ballot(softmax.rescale[0] != 1 || softmax.rescale[1] != 1)) softmax.rescale_sums(sums);
    add_values(sums, scores);
  }

  // Adds up, in a fixed order, what warps have for the same rows. True in the warps that then have results.
  template <bool Folded>
  FC_FUNCTION static bool gather(f32 (&sums)[Width / 2], Softmax<Folded>& softmax) {
    cp_async_wait_all();
    if constexpr (kAcross == 1) return true;
    const int warp = threadIdx.x / 32;
    const auto place = [](int other, int i) { return lines(0, 0) + ((i / 4 * (kAcross - 1) + other - 1) * 32 + threadIdx.x % 32) * 16; };
    if (warp) {
      write_vector(place(warp, Width / 2), bits_of(softmax.top[0]), bits_of(softmax.top[1]), bits_of(softmax.total[0]), bits_of(softmax.total[1]));
#pragma unroll
      for (int i = 0; i < Width / 2; i += 4) write_vector(place(warp, i), bits_of(sums[i]), bits_of(sums[i + 1]), bits_of(sums[i + 2]), bits_of(sums[i + 3]));
    }
    barrier();
#pragma unroll 1
    for (int other = 1; !warp && other < kAcross; ++other) {
      u32 theirs[4];
      f32 weights[2];
      read_vector(theirs, place(other, Width / 2));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights[half] = softmax.weight_of(as_f32(theirs[half]) - softmax.raise(half, as_f32(theirs[half])));
        softmax.total[half] = softmax.total[half] * softmax.rescale[half] + as_f32(theirs[2 + half]) * weights[half];
      }
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) {
        if (i % 4 == 0) read_vector(theirs, place(other, i));
        sums[i] = sums[i] * softmax.rescale[i / 2 % 2] + as_f32(theirs[i % 4]) * weights[i / 2 % 2];
      }
    }
    return !warp;
  }
};

}  // namespace fc
