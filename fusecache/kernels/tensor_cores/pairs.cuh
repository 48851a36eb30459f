// Arithmetic on two 16-bit floats in one word, with which a prologue makes what tensor cores take.
#pragma once

namespace fc {

template <class T> constexpr u32 kPairOfOnes = is<T, bf16> ? 0x3f803f80u : 0x3c003c00u;
constexpr u32 kPairOfSigns = 0x80008000u;

template <class T> FC_FUNCTION u32 pair_mul(u32 a, u32 b) { return pair_fma<T>(a, b, kPairOfSigns); }
template <class T> FC_FUNCTION u32 pair_add(u32 a, u32 b) { return pair_fma<T>(a, kPairOfOnes<T>, b); }
template <class T> FC_FUNCTION u32 pair_sub(u32 a, u32 b) { return pair_fma<T>(b, kPairOfOnes<T> | kPairOfSigns, a); }

// The 16 bits of each word from the given byte on.
template <int LowByte, int HighByte>
FC_FUNCTION u32 pair_of(u32 low, u32 high) {
  return permute_bytes(low, high, LowByte | (LowByte + 1) % 4 << 4 | (HighByte + 4) << 8 | ((HighByte + 1) % 4 + 4) << 12);
}

// Two fields of `Width` bits as the last bits of 128 in bf16, or of 1,024 in f16. That spares converting them.
template <class T, int Width, int LowBit, int HighBit>
FC_FUNCTION u32 biased_pair(u32 low, u32 high) {
  const u32 both = pair_of<LowBit / 8, HighBit / 8>(low >> LowBit % 8, high >> HighBit % 8);
  return and_or(both, ((1u << Width) - 1) * 0x10001u, is<T, bf16> ? 0x43004300u : 0x64006400u);
}

// Two fp8 numbers, from the given bytes. T holds them exactly.
template <class T, class From, int LowByte, int HighByte>
FC_FUNCTION u32 widened_pair(u32 low, u32 high) {
  const u32 pair = pair_from_fp8<From>(permute_bytes(low, high, LowByte | (HighByte + 4) << 4));
  if constexpr (is<T, f16>) return pair;
  else return pair_of<2, 2>(bits_of(from_f16(u16(pair))), bits_of(from_f16(u16(pair >> 16))));
}

template <class T>
FC_FUNCTION u32 word_of_bytes(Computed<T> a, Computed<T> b, Computed<T> c, Computed<T> d) {
  // These are values of T already. An f8e5m2 is the high byte of an f16, and converting to it would saturate an infinity.
  if constexpr (is<T, f8e5m2>) return permute_bytes(to_f16_pair(a, b), to_f16_pair(c, d), 0x7531);
  else return encode<T>({a, b, c, d}).words[0];
}

// Only the last five bits of `lane` count. The whole warp must call it.
FC_FUNCTION f32 look_up(f32 entry, u32 lane) { return as_f32(word_from_lane(bits_of(entry), lane)); }

}  // namespace fc
