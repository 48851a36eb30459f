// Attention on the tensor cores of sm_80 and later. Warps share a tile's rows, or where it has only 16, its keys.
#pragma once

#include "attention_tiles.cuh"

namespace fc {

// `Ahead` is 1 where an operand is fetched into registers, a turn before it goes to shared memory. Where `Cache` is fp8,
// keys and values lie there as they do in memory, and are widened on their way to the tensor cores.
template <class T, class Cache, int Depth, int Width, int TileM, int TileN, int Stages, int Ahead>
struct MmaAttention {
  static constexpr int kAcross = TileM == 16 ? TileN / 16 : 1, kKeys = TileN / kAcross, kLine = 128 / sizeof(Cache);
  static constexpr int kKeyPanels = (Depth + kLine - 1) / kLine, kPanels = kKeyPanels + (Width + kLine - 1) / kLine;

  KeyTile<i32> queue[Stages + Ahead];  // from the one to multiply, to the one to fetch
  int filled = 0;

  FC_FUNCTION static int warp_row() { return kAcross == 1 ? threadIdx.x / 32 * 16 : 0; }
  FC_FUNCTION static int warp_key() { return kAcross == 1 ? 0 : threadIdx.x / 32 * 16; }
  FC_FUNCTION static u32 query_lines(int panel) { return tile_memory() + panel * TileM * 128; }
  FC_FUNCTION static u32 lines(int stage, int panel) { return query_lines((Depth + 63) / 64) + (stage * kPanels + panel) * TileN * 128; }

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
    add_weighted_lines<T>(sums, weights, warp_key(), [&](int panel) { return present_lines(kKeyPanels + panel); });
  }

  // Of the low halves of two words, which are f16.
  template <class Widen>
  FC_FUNCTION static u32 widened(u32 first, u32 second, Widen widen) {
    return to_narrow_pair<T>(widen(from_f16(u16(first))), widen(from_f16(u16(second))));
  }

  // A thread gets four neighbours along a key, where `mma_sync` means two pairs. So it takes the same four of the queries.
  template <class Widen>
  FC_FUNCTION void multiply_keys(f32 (&scores)[8], Widen widen) const {
#pragma unroll
    for (int depth = 0; depth < Depth; depth += 32) {
      u32 keys[4];
      load_square<false>(keys, present_lines(depth / 128), warp_key(), depth / 2);
#pragma unroll
      for (int step = 0; step < 2 && depth + 16 * step < Depth; ++step) {
        const u32 place = query_lines(depth / 64) + swizzled(threadIdx.x % 32 / 4, depth % 64 + 16 * step + threadIdx.x % 4 * 4);
        u32 above[2], below[2];
        read_pair(above, place), read_pair(below, place + 8 * 128);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 word = keys[2 * step + half], low = pair_from_fp8<Cache>(word), high = pair_from_fp8<Cache>(word >> 16);
          mma_sync<T>(scores + 4 * half, {above[0], below[0], above[1], below[1]}, widened(low, low >> 16, widen), widened(high, high >> 16, widen));
        }
      }
    }
  }

  // Of each 16 columns, the even ones go to the first 8 sums and the odd ones to the others. `gather` undoes that.
  template <class Widen>
  FC_FUNCTION void add_values(f32 (&sums)[Width / 2], const f32 (&weights)[8], Widen widen) const {
    u32 left[4];
    pack_weights<T>(left, weights);
#pragma unroll
    for (int column = 0; column < Width; column += 32) {
      u32 values[4];
      load_square<true>(values, present_lines(kKeyPanels + column / 128), warp_key(), column / 2);
#pragma unroll
      for (int step = 0; step < 2 && column + 16 * step < Width; ++step) {
        u32 keys[4];  // two columns of each of the thread's four
#pragma unroll
        for (int i = 0; i < 4; ++i) keys[i] = pair_from_fp8<Cache>(values[2 * step + i / 2] >> i % 2 * 16);
#pragma unroll
        for (int shift = 0; shift < 32; shift += 16)
          mma_sync<T>(sums + column / 2 + 8 * step + shift / 4, left, widened(keys[0] >> shift, keys[1] >> shift, widen),
                      widened(keys[2] >> shift, keys[3] >> shift, widen));
      }
    }
  }

  // From columns 4t to 4t + 3 in the t-th lane of four, to 2t, 2t + 1, 2t + 8 and 2t + 9.
  FC_FUNCTION static void restore_columns(f32 (&sums)[Width / 2]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < Width / 2; first += 8) {
      f32 own[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto theirs = [&](int pair) {
          return as_f32(word_from_lane(bits_of(sums[first + i % 2 * 4 + (i & 2) + pair]), lane / 4 * 4 + i / 4 * 2 + lane % 4 / 2));
        };
        const f32 low = theirs(0), high = theirs(1);
        own[i] = lane % 2 ? high : low;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[first + i] = own[i];
    }
  }

  // With an fp8 cache, the last two give what an element of a key and of a value stands for.
  template <bool Folded, class Modify, class WidenKey = int, class WidenValue = int>
  FC_FUNCTION void attend(f32 (&sums)[Width / 2], Softmax<Folded>& softmax, Modify modify, WidenKey key = 0, WidenValue value = 0) const {
    cp_async_commit_group();
    if (!present().exists) return;
    f32 scores[kKeys / 2] = {};
    if constexpr (is_fp8<Cache>) multiply_keys(scores, key);
    else multiply_keys(scores);
    modify(scores, present().first + warp_key(), present().is_partial);
    softmax.add(scores);
    if (ballot(softmax.rescale[0] != 1 || softmax.rescale[1] != 1)) softmax.rescale_sums(sums);
    if constexpr (is_fp8<Cache>) add_values(sums, scores, value);
    else add_values(sums, scores);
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
    if constexpr (is_fp8<Cache>) {
      if (!warp) restore_columns(sums);
    }
    return !warp;
  }
};

}  // namespace fc
