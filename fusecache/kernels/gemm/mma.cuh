// A tile of a matrix product on the tensor cores of sm_80 and later.
#pragma once

#include "tiles.cuh"

namespace fc {

template <class Left, class Right, int TileM, int TileN, int Products, bool LeftTransposed, bool RightTransposed, int WarpsDown, int WarpsAcross, int Stages>
struct TensorTile {
  using Own = Tile<TileM, TileN, Products, LeftTransposed, RightTransposed, WarpsDown, WarpsAcross>;
  using Sum = SumOf<Left>;
  template <int Operand> using Element = typename Choose<Operand == 0, Left, Right>::type;
  static constexpr int kSize = sizeof(Left), kTileK = 128 / kSize, kVector = 16 / kSize;

  FC_FUNCTION static int warp_row() { return Own::warp_row(); }
  FC_FUNCTION static int warp_column() { return Own::warp_column(); }
  FC_FUNCTION static u32 lines(int stage, int first) { return tile_memory() + (stage * Own::kLines + first) * 128; }
  template <int Operand> FC_FUNCTION static u32 lines_of(int stage) { return lines(stage, Own::template kFirstLine<Operand>); }

  template <int Operand>
  FC_FUNCTION static void put(int line, int step, Computed<Element<Operand>> value) {
    using T = Element<Operand>;
    const u32 to = lines_of<Operand>(0) + offset_of<Own::template kTransposed<Operand>>(line, step * kSize / 2);
    if constexpr (kSize == 2) write_half(to, to_narrow_pair<T>(value, 0.0f));
    else if constexpr (is<T, i8>) write_byte(to + step % 2, value);
    else write_byte(to + step % 2, to_bits<T>(value));
  }

  template <int Operand, class Locate>
  FC_FUNCTION void fill_from(Locate locate) {
    Own::template move_narrow_elements<Operand, kTileK>(locate, [](int line, int step, auto value) { put<Operand>(line, step, value); });
  }

  template <int Operand, class Read>
  FC_FUNCTION void fill(Read read) {
    Own::template move_elements<Operand, kTileK>(read, [](int line, int step, auto value) { put<Operand>(line, step, value); });
  }

  // Starts copying the operand from `first` and `k` on. It has `extent` lines of `k_extent` elements, and zeros beyond those.
  template <int Operand>
  FC_FUNCTION void copy(int stage, const Element<Operand>* matrix, i64 pitch, int first, int extent, int k, int k_extent) {
    constexpr bool transposed = Own::template kTransposed<Operand>;
    constexpr int side = Own::template kSide<Operand>, vectors = transposed ? side / 8 : 8;
    const u32 to = lines_of<Operand>(stage);
#pragma unroll
    for (int i = 0; i < side * 8; i += Own::kThreads) {
      const int inner = (i + threadIdx.x) % vectors * 8, outer = (i + threadIdx.x) / vectors;
      if (side * 8 % Own::kThreads && i + threadIdx.x >= side * 8) break;
      const int along = (transposed ? first : k) + inner * 2 / kSize, down = (transposed ? k : first) + outer;
      const int count = down < (transposed ? k_extent : extent) ? maximum(minimum<int>((transposed ? extent : k_extent) - along, +kVector), 0) : 0;
      const u32 offset = transposed ? offset_of<true>(inner, outer) : offset_of<false>(outer, inner);
      cp_async_zfill(to + offset, count ? matrix + down * pitch + along : matrix, kSize * count);
    }
  }

  // `use` gets each stage once it is full, and its first element of K.
  template <class I, class Load, class Use>
  FC_FUNCTION void each_stage(I k_extent, Load load, Use use) {
    int filled = 0, stage = 0;
    const auto fill_next = [&](I k) {
      if (k < k_extent) load(filled, k);
      cp_async_commit_group();
      filled = filled + 1 == Stages ? 0 : filled + 1;
    };
#pragma unroll 1
    for (int ahead = 0; ahead < Stages - 1; ++ahead) fill_next(ahead * kTileK);
    for (I k = 0; k < k_extent; k += kTileK, stage = stage + 1 == Stages ? 0 : stage + 1) {
      if constexpr (Stages > 1) cp_async_wait_group<Stages - 2>();
      barrier();  // and so every warp is done with the stage that is filled next
      fill_next(k + (Stages - 1) * kTileK);
      if constexpr (Stages == 1) barrier();
      use(stage, k);
    }
  }

  template <bool Transposed>
  FC_FUNCTION static void load_square(u32 (&words)[4], u32 operand, int across, int k) {
    const int line = threadIdx.x % 8, side = threadIdx.x / 8 % 2 * 8, later_k = threadIdx.x / 16 % 2 * 8;
    ldmatrix<Transposed>(words, operand + offset_of<Transposed>(across + side + line * !Transposed, k + later_k + line * Transposed));
  }

  template <int Blocks, int Count>
  FC_FUNCTION static void multiply_stage(Sum (&acc)[Blocks][Count], int stage) {
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
      u32 left[Blocks][4];
#pragma unroll
      for (int block = 0; block < Blocks; ++block) load_square<LeftTransposed>(left[block], lines(stage, 0), warp_row() + block * 16, k);
#pragma unroll
      for (int i = 0; i < Count; i += 8) {
        u32 right[4];
        load_square<RightTransposed>(right, lines(stage, TileM + i / (Count / Products) * TileN), warp_column() + i % (Count / Products) * 2, k);
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          multiply_add<Left, Right>(acc[block] + i, left[block], right[0], right[2]);
          multiply_add<Left, Right>(acc[block] + i + 4, left[block], right[1], right[3]);
        }
      }
    }
  }
};

}  // namespace fc
