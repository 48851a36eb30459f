// What the two kernels on tensor cores have in common. A thread has two rows, as in a product's epilogue.
#pragma once

#include <tensor_cores.cuh>
#include "attend_row.cuh"
#include "lines.cuh"
#include "pairs.cuh"
#include "quads.cuh"

namespace fc {

struct Work { i32 batch, tile; };

// So many batches go `together` that their keys stay in the L2 cache. Under a causal mask later rows take longer, so
// each group runs the other way from the one before, and the last ends with its first rows.
FC_FUNCTION Work work_of(u32 number, u32 batches, u32 down, u32 together) {
  const u32 group = number / (together * down), first = group * together, own = minimum(together, batches - first);
  const u32 rest = number - first * down, step = rest / own;
  return {i32(first + rest - step * own), i32(((batches - 1) / together - group) % 2 ? step : down - 1 - step)};
}

// 0, or NaN if any of them is a NaN or an infinity.
template <int Count>
FC_FUNCTION f32 times_zero(const f32 (&numbers)[Count]) {
  f32 zero = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) zero += numbers[i] * 0;
  return zero;
}

// A softmax over scores times `scale`, tile by tile. `Folded` saves an instruction for each score, by folding the scale
// and the shift into one multiply-add. That loses digits on huge scores, which an additive mask can make.
template <bool Folded>
struct Softmax {
  static constexpr f32 kLog2e = 1.44269504f, kLn2 = 0.693147181f;
  f32 factor, top[2] = {lowest<f32>(), lowest<f32>()}, total[2] = {}, rescale[2] = {};

  FC_FUNCTION Softmax(f32 scale) : factor(scale * kLog2e) {}

  FC_FUNCTION f32 weight_of(f32 difference) const { return exp2_approx(Folded ? difference : difference * factor); }

  // Gives the shift.
  FC_FUNCTION f32 raise(int half, f32 high) {
    high = fmaxf(high, top[half]);
    const f32 shift = high == lowest<f32>() ? 0 : high;
    rescale[half] = weight_of(top[half] - shift), top[half] = high;
    return shift;
  }

  // Turns scores into weights. Earlier sums must then be rescaled.
  template <int Count>
  FC_FUNCTION void add(f32 (&scores)[Count]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      f32* const own = scores + 2 * half;
      f32 high = fmaxf(own[0], own[1]), sum = 0;
#pragma unroll
      for (int i = 4; i < Count; i += 4) high = fmaxf(high, fmaxf(own[i], own[i + 1]));
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2) high = fmaxf(high, as_f32(shuffle(bits_of(high), distance)));
      const f32 shift = raise(half, Folded ? high * factor : high);
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) {
        f32& score = own[i / 2 * 4 + i % 2];
        sum += score = weight_of(Folded ? score * factor - shift : score - shift);
      }
      total[half] = total[half] * rescale[half] + sum;
    }
  }

  template <int Count>
  FC_FUNCTION void rescale_sums(f32 (&sums)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= rescale[i / 2 % 2];
  }

  // Divides the sums. False if `attend_row` must do the warp's rows again, as where a hidden NaN met a weight of 0.
  template <int Count>
  FC_FUNCTION bool finish(f32 (&sums)[Count], Logsumexp<f32> (&logsumexp)[2]) {
    bool is_sound = factor > 0 && factor < highest<f32>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2) total[half] += as_f32(shuffle(bits_of(total[half]), distance));
      rescale[half] = total[half] == 0 ? 0 : reciprocal_approx(total[half]);
      logsumexp[half] = Logsumexp<f32>::of(top[half] * (Folded ? kLn2 : 1), total[half]);
      is_sound &= !Folded || top[half] == lowest<f32>() || fabsf(top[half]) < 0x1p16f;
    }
    rescale_sums(sums);
    return !ballot(!is_sound || times_zero(total) + times_zero(sums) != 0);
  }
};

template <class T, int Count>
FC_FUNCTION void pack_weights(u32 (&words)[Count / 2], const f32 (&weights)[Count]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) words[i] = to_narrow_pair<T>(weights[2 * i], weights[2 * i + 1]);
}

// 16 x 16 elements, for `mma_sync`.
template <bool Transposed>
FC_FUNCTION void load_square(u32 (&words)[4], u32 panel, int line, int column) {
  ldmatrix<Transposed>(words, panel + swizzled(line + threadIdx.x % 16, column % 64 + threadIdx.x / 16 % 2 * 8));
}

// Adds the product of a warp's 16 rows of `weights` and the lines from `first` on. `panel` gives each 64 columns' place.
template <class T, int Count, int Weights, class Panel>
FC_FUNCTION void add_weighted_lines(f32 (&sums)[Count], const f32 (&weights)[Weights], int first, Panel panel) {
  u32 words[Weights / 2];
  pack_weights<T>(words, weights);
#pragma unroll
  for (int key = 0; key < 2 * Weights; key += 16) {
    const u32 left[] = {words[key / 4], words[key / 4 + 1], words[key / 4 + 2], words[key / 4 + 3]};
#pragma unroll
    for (int column = 0; column < 2 * Count; column += 16) {
      u32 lines[4];
      load_square<true>(lines, panel(column / 64), first + key, column);
      mma_sync<T>(sums + column / 2, left, lines[0], lines[1]);
      mma_sync<T>(sums + column / 2 + 4, left, lines[2], lines[3]);
    }
  }
}

}  // namespace fc
