// Scalar arithmetic with PyTorch's meaning, where that is not C++'s.
#pragma once

namespace fc {

template <class T>
FC_FUNCTION T highest() {
  if constexpr (is_float<T>) return as_f32(0x7f800000u);
  else if constexpr (T(-1) > T(0)) return T(-1);
  else return T(~u64(0) >> (65 - 8 * sizeof(T)));
}

template <class T>
FC_FUNCTION T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else if constexpr (T(-1) > T(0)) return T(0);
  else return T(-highest<T>() - 1);
}

template <class T> FC_FUNCTION T not_a_number() { return as_f32(0x7fc00000u); }

// Integers wrap around.
template <class T>
FC_FUNCTION T add(T a, T b) {
  if constexpr (is_float<T>) return a + b;
  else return T(Unsigned<T>(a) + Unsigned<T>(b));
}

template <class T>
FC_FUNCTION T mul(T a, T b) {
  if constexpr (is_float<T>) return a * b;
  else return T(Unsigned<T>(a) * Unsigned<T>(b));
}

template <class T> FC_FUNCTION T sub(T a, T b) { return T(Unsigned<T>(a) - Unsigned<T>(b)); }
template <class T> FC_FUNCTION T abs(T a) { return a < T(0) ? sub<T>(0, a) : a; }
template <class T> FC_FUNCTION T sign(T a) { return T(int(a > T(0)) - int(a < T(0))); }
template <class T> FC_FUNCTION bool sign_bit(T a) { return bits_of(a) >> (8 * sizeof(T) - 1); }

// NaN wins.
template <class T> FC_FUNCTION T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FC_FUNCTION T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T>
FC_FUNCTION T shift_left(T a, T b) {
  return u64(b) >= 8 * sizeof(T) ? T(0) : T(Unsigned<T>(a) << b);
}

template <class T>
FC_FUNCTION T shift_right(T a, T b) {
  return u64(b) >= 8 * sizeof(T) ? T(a < T(0) ? -1 : 0) : T(a >> b);
}

template <class T>
FC_FUNCTION T power(T base, T exponent) {
  if (exponent < T(0)) return base == T(1) ? T(1) : base == T(-1) ? T(exponent & 1 ? -1 : 1) : T(0);
  T result = 1;
  for (; exponent; exponent >>= 1, base = mul(base, base))
    if (exponent & 1) result = mul(result, base);
  return result;
}

// An integer division by zero, which PyTorch refuses on a CPU, gives 0.
template <class T>
FC_FUNCTION T trunc_divide(T a, T b) {
  if constexpr (is<T, f32>) return truncf(a / b);
  else if constexpr (is<T, f64>) return trunc(a / b);
  else return b == T(0) ? T(0) : i64(b) == -1 ? sub<T>(0, a) : T(a / b);
}

template <class T>
FC_FUNCTION T trunc_remainder(T a, T b) {
  if constexpr (is<T, f32>) return fmodf(a, b);
  else if constexpr (is<T, f64>) return fmod(a, b);
  else return b == T(0) || i64(b) == -1 ? T(0) : T(a % b);
}

template <class T> FC_FUNCTION bool signs_differ(T rest, T b) { return rest != T(0) && (rest < T(0)) != (b < T(0)); }

template <class T>
FC_FUNCTION T remainder(T a, T b) {
  const T rest = trunc_remainder(a, b);
  return signs_differ(rest, b) ? T(rest + b) : rest;
}

template <class T>
FC_FUNCTION T floor_divide(T a, T b) {
  const T rest = trunc_remainder(a, b);
  if constexpr (is_float<T>) {
    // From the exact remainder: rounding a / b first can land on the wrong side of a whole number.
    if (b == 0) return a / b;
    const T near = (a - rest) / b - T(signs_differ(rest, b));
    if (near == 0) return T(copysign(0.0, f64(a / b)));
    const T below = T(floor(f64(near)));
    return near - below > T(0.5) ? below + 1 : below;
  } else {
    return T(trunc_divide(a, b) - T(signs_differ(rest, b)));
  }
}

template <class To, class From>
FC_FUNCTION To cast(From x) {
  if constexpr (is<To, bool>) return x != From(0);
  // Through a wider integer, so that -1.0 becomes the byte 255 as it does in PyTorch.
  else if constexpr (is_float<From> && !is_float<To> && sizeof(To) < 4) return To(i32(x));
  else return To(x);
}

FC_FUNCTION f32 exp_of_negative(f32 x) { return exp2_approx(x * 1.44269504f); }
FC_FUNCTION f64 exp_of_negative(f64 x) { return exp(x); }
FC_FUNCTION f32 sigmoid(f32 x) { return reciprocal_approx(1.0f + exp2_approx(x * -1.44269504f)); }
FC_FUNCTION f64 sigmoid(f64 x) { return 1.0 / (1.0 + exp(-x)); }

// In half the instructions of `erff`: a minimax fit of log2(erfc(t)) / t, which keeps falling. It is within 2^-22, absolute.
FC_FUNCTION f32 one_plus_erf(f32 x) {
  constexpr f32 terms[] = {0.00032643453f, -0.0011442199f, -0.0012741911f, 0.028635286f, -0.14863092f, -0.91839f, -1.6279101f};
  const f32 t = fabsf(x);
  f32 sum = -2.9300996e-05f;
#pragma unroll
  for (int i = 0; i < 7; ++i) sum = sum * t + terms[i];
  const f32 erfc = exp2_approx(sum * t);
  return x < 0.0f ? erfc : 2.0f - erfc;
}

// For x from 0 to 1: a minimax fit of (log(1 + x) - x) / x^2. The result is within 1.3 * 2^-23, relative.
FC_FUNCTION f32 log1p_of_fraction(f32 x) {
  constexpr f32 terms[] = {-0.0300658122f, 0.0792045668f, -0.137538046f, 0.191536561f, -0.248571634f, 0.33321324f, -0.499996483f};
  f32 sum = 0.00536482967f;
#pragma unroll
  for (int i = 0; i < 7; ++i) sum = sum * x + terms[i];
  return sum * x * x + x;
}

// sin(x), or cos(x) with `Cosine`, for |x| up to 2^19. It takes half the instructions of CUDA's, by reducing x to within
// a quarter turn of a zero, where one minimax polynomial serves. The result is within 2 * 2^-23, relative.
template <bool Cosine>
FC_FUNCTION f32 sine_of_moderate(f32 x) {
  constexpr f32 rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const f32 nearest = Cosine ? fmaf(x, 0.318309873f, 0.5f) + rounder : fmaf(x, 0.318309873f, rounder);
  const f32 half_turns = Cosine ? nearest - rounder - 0.5f : nearest - rounder;
  const f32 rest = fmaf(half_turns, -0x1.846988p-47f, fmaf(half_turns, -0x1.4442dp-23f, fmaf(half_turns, -0x1.921fb4p+1f, x)));
  const f32 square = rest * rest;
  const f32 ratio = fmaf(fmaf(fmaf(fmaf(2.59626927e-6f, square, -1.9805404e-4f), square, 8.3330106e-3f), square, -0.166666582f), square, 1.0f);
  return as_f32(bits_of(rest * ratio) ^ bits_of(nearest) << 31);
}

template <bool Cosine> FC_CALLED f32 sine_of_any(f32 x) { return Cosine ? cosf(x) : sinf(x); }
FC_FUNCTION f32 sin(f32 x) { return fabsf(x) > 0x1p19f ? sine_of_any<false>(x) : sine_of_moderate<false>(x); }
FC_FUNCTION f32 cos(f32 x) { return fabsf(x) > 0x1p19f ? sine_of_any<true>(x) : sine_of_moderate<true>(x); }
FC_FUNCTION f64 sin(f64 x) { return ::sin(x); }
FC_FUNCTION f64 cos(f64 x) { return ::cos(x); }

FC_FUNCTION i32 flip_negative(i32 bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
FC_FUNCTION i32 to_ordered(f32 x) { return x != x ? 0x7fffffff : flip_negative(i32(bits_of(x))); }
FC_FUNCTION f32 from_ordered(i32 key) { return as_f32(u32(flip_negative(key))); }

// Indices are not negative wherever they are used, and dividing unsigned is cheaper.
template <class T> FC_FUNCTION T quotient(T a, T b) { return b ? T(Unsigned<T>(a) / Unsigned<T>(b)) : 0; }
template <class T> FC_FUNCTION T modulo(T a, T b) { return b ? T(Unsigned<T>(a) % Unsigned<T>(b)) : 0; }
template <> FC_CALLED i64 quotient(i64 a, i64 b) { return b ? u64(a) / u64(b) : 0; }

// Division by a size that the host has turned into a multiplier and a shift.
FC_FUNCTION i32 quotient(i32 a, u32 magic, u32 shift) { return i32((multiply_high(a, magic) + u32(a)) >> shift); }

#ifndef FC_HAS_BF16
FC_FUNCTION u32 to_bf16(f32 x) {
  const u32 bits = bits_of(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

FC_FUNCTION u32 to_bf16_pair(f32 low, f32 high) { return to_bf16(low) | to_bf16(high) << 16; }
#endif

#if !FC_HAS_FP8
// Rounds to nearest even, saturates, and keeps NaN.
template <class T>
FC_FUNCTION u32 to_fp8(f32 x) {
  constexpr int fraction = is<T, f8e4m3> ? 3 : 2, bias = is<T, f8e4m3> ? 7 : 15, dropped = 23 - fraction;
  if (x != x) return 0x7f;
  const f32 size = fminf(fabsf(x), is<T, f8e4m3> ? 448.0f : 57344.0f);
  const u32 bits = bits_of(size), sign = bits_of(x) >> 31 << 7;
  if (bits < u32(128 - bias) << 23) return sign | u32(rintf(size * f32(1 << (bias - 1 + fraction))));
  const u32 rounded = bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  return sign | ((rounded >> dropped) - (u32(127 - bias) << fraction));
}

template <class T> FC_FUNCTION u32 to_fp8_pair(f32 low, f32 high) { return to_fp8<T>(low) | to_fp8<T>(high) << 8; }
#endif

template <class T>
FC_FUNCTION u32 to_narrow_pair(f32 low, f32 high) {
  if constexpr (is<T, bf16>) return to_bf16_pair(low, high);
  else if constexpr (is<T, f16>) return to_f16_pair(low, high);
  else return to_fp8_pair<T>(low, high);
}

// The element of type T in the low bits of a word.
template <class T>
FC_FUNCTION Computed<T> decode(u32 word) {
  if constexpr (is<T, f32>) return as_f32(word);
  else if constexpr (is<T, bf16>) return as_f32(word << 16);
  else if constexpr (is<T, f16>) return from_f16(u16(word));
  else if constexpr (is<T, f8e5m2>) return from_f16(u16(word << 8));
  else if constexpr (is<T, f8e4m3>)
    return (word & 0x7f) == 0x7f ? not_a_number<f32>() : from_f16(u16((word & 0x80) << 8 | (word & 0x7f) << 7)) * 256.0f;
  else if constexpr (is<T, bool>) return u8(word) != 0;
  else return T(word);
}

template <class T>
FC_FUNCTION f32 round_to(f32 x) {
  if constexpr (is<T, bf16>) return as_f32(to_bf16_pair(0.0f, x));
  else return decode<T>(to_narrow_pair<T>(x, 0.0f));
}

// The bits of `a / b`. The GPU's division takes a slow path for a zero, so a small number stands in for that.
FC_FUNCTION f32 divide_sparse(f32 a, f32 b) {
  const f32 quotient = (a == 0 ? 0x1p-40f : a) / b;
  return a == 0 ? a * quotient : quotient;
}

// The low bits are those of x as a T in memory. A value of 16 bits must be rounded already.
template <class T>
FC_FUNCTION Unsigned<T> to_bits(Computed<T> x) {
  if constexpr (!is_narrow<T>) return bits_of(x);
  else if constexpr (is<T, bf16>) return bits_of(x) >> 16;
  else if constexpr (is<T, f8e5m2>)  // conversion would saturate an infinity
    return fabsf(x) == highest<f32>() ? to_f16_pair(x, 0.0f) >> 8 : to_narrow_pair<T>(x, 0.0f);
  else return to_narrow_pair<T>(x, 0.0f);
}

template <class T, class Integer>
FC_FUNCTION Computed<T> from_bits(Integer bits) {
  if constexpr (is<T, f64>) return as_f64(u64(bits));
  else return decode<T>(u32(bits));
}

}  // namespace fc
