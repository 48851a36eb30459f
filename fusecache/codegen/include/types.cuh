// Element types, under the names that specs use.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

// Narrow floats exist only in memory. They are computed as f32.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct f8e4m3 { u8 bits; };
struct f8e5m2 { u8 bits; };

namespace fc {

template <class A, class B> constexpr bool is = false;
template <class A> constexpr bool is<A, A> = true;
template <class T> constexpr bool is_float = is<T, f32> || is<T, f64>;
template <class T> constexpr bool is_fp8 = is<T, f8e4m3> || is<T, f8e5m2>;
template <class T> constexpr bool is_narrow = is<T, f16> || is<T, bf16> || is_fp8<T>;

// What the caches should do with an access.
enum Caching { kKeep, kEvict, kWithNeighbours, kPastL1 };

template <bool First, class A, class B> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };

template <class T> using Computed = typename Choose<is_narrow<T>, f32, T>::type;
template <class T> using Unsigned = typename Choose<sizeof(T) == 8, u64, u32>::type;

}  // namespace fc
