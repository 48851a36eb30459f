// A tile of a matrix product without tensor cores.
#pragma once

#include "tiles.cuh"

namespace fc {

template <class T, int TileM, int TileN, int Products, bool LeftTransposed, bool RightTransposed, int WarpsDown, int WarpsAcross>
struct ScalarTile {
  using Own = Tile<TileM, TileN, Products, LeftTransposed, RightTransposed, WarpsDown, WarpsAcross>;
  static constexpr int kTileK = 32, kPitch = Own::kLines + 2;  // the padding spreads a line's steps over the banks

  FC_FUNCTION static int warp_row() { return Own::warp_row(); }
  FC_FUNCTION static int warp_column() { return Own::warp_column(); }

  template <int Operand, class Read>
  FC_FUNCTION void fill(Read read) {
    T* const lines = dynamic_shared<T>(0) + Own::template kFirstLine<Operand>;
    Own::template move_elements<Operand, kTileK>(read, [=](int line, int step, T value) { lines[step * kPitch + line] = value; });
  }

  template <class I, class Load, class Use>
  FC_FUNCTION void each_stage(I k_extent, Load load, Use use) {
    for (I k = 0; k < k_extent; k += kTileK) {
      load(0, k);
      barrier();
      use(0, k);
      barrier();
    }
  }

  // Each stage is summed apart. Added singly to a large total, like terms would all round one way.
  template <int Blocks, int Count>
  FC_FUNCTION static void multiply_stage(T (&acc)[Blocks][Count], int) {
    const T* const left = dynamic_shared<T>(0) + warp_row() + threadIdx.x % 32 / 4;
    const T* const right = dynamic_shared<T>(0) + TileM + warp_column() + threadIdx.x % 4 * 2;
    T run[Blocks][Count] = {};
#pragma unroll 4
    for (int at = 0; at < kTileK * kPitch; at += kPitch) {
#pragma unroll
      for (int i = 0; i < Blocks * Count; ++i) {
        const int block = i / Count, product = i % Count / (Count / Products), column = i % (Count / Products) / 4 * 8 + i % 2;
        run[block][i % Count] = fused(left[at + block * 16 + i / 2 % 2 * 8], right[at + product * TileN + column], run[block][i % Count]);
      }
    }
#pragma unroll
    for (int i = 0; i < Blocks * Count; ++i) acc[i / Count][i % Count] = add(acc[i / Count][i % Count], run[i / Count][i % Count]);
  }

  FC_FUNCTION static T fused(T a, T b, T sum) {
    if constexpr (is<T, f32>) return fmaf(a, b, sum);
    else if constexpr (is<T, f64>) return fma(a, b, sum);
    else return a * b + sum;
  }
};

}  // namespace fc
