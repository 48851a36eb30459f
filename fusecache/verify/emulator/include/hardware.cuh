// The host's twin of codegen/include/hardware.cuh. It includes no C++ header, which would triple the compile time.
#pragma once

#include "machine.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define FC_FUNCTION inline
#define FC_CALLED inline
#define FC_HAS_FP8 0
#define fma __builtin_fma
#define fmaf __builtin_fmaf
#define memcpy __builtin_memcpy

static thread_local Machine* machine;
#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define blockDim (machine->block_size)
#define gridDim (machine->grid_size)

#define FC_MATH1(name) extern "C" f64 name(f64) noexcept; extern "C" f32 name##f(f32) noexcept;
#define FC_MATH2(name) extern "C" f64 name(f64, f64) noexcept; extern "C" f32 name##f(f32, f32) noexcept;
FC_MATH1(fabs) FC_MATH1(floor) FC_MATH1(ceil) FC_MATH1(trunc) FC_MATH1(rint) FC_MATH1(sqrt) FC_MATH1(erf) FC_MATH1(erfc)
FC_MATH1(exp) FC_MATH1(exp2) FC_MATH1(expm1) FC_MATH1(log) FC_MATH1(log2) FC_MATH1(log10) FC_MATH1(log1p)
FC_MATH1(sin) FC_MATH1(cos) FC_MATH1(tan) FC_MATH1(asin) FC_MATH1(acos) FC_MATH1(atan)
FC_MATH1(sinh) FC_MATH1(cosh) FC_MATH1(tanh) FC_MATH1(asinh) FC_MATH1(acosh) FC_MATH1(atanh) FC_MATH1(lgamma)
FC_MATH2(pow) FC_MATH2(fmod) FC_MATH2(fmax) FC_MATH2(fmin) FC_MATH2(copysign) FC_MATH2(atan2) FC_MATH2(hypot)
inline f64 rsqrt(f64 x) { return 1 / sqrt(x); }
inline f32 rsqrtf(f32 x) { return f32(rsqrt(x)); }

// The t >= 0 with erf(t) = share and erfc(t) = rest, by bisection. The smaller of the two has more digits.
inline f64 invert_erf(f64 share, f64 rest) {
  if (!(rest > 0)) return rest == 0 ? __builtin_inf() : __builtin_nan("");
  if (share < 1e-9) return share * 0.88622692545275801;
  f64 low = 0, high = 28;
  for (int step = 0; step < 96; ++step) {
    const f64 middle = (low + high) / 2;
    ((share < rest ? erf(middle) < share : erfc(middle) > rest) ? low : high) = middle;
  }
  return high;
}

inline f64 erfinv(f64 x) { return copysign(invert_erf(fabs(x), 1 - fabs(x)), x); }
inline f64 normcdfinv(f64 p) { return copysign(sqrt(2) * invert_erf(fabs(2 * p - 1), 2 * fmin(p, 1 - p)), p - 0.5); }

inline f64 erfcx(f64 x) {
  if (x < -27) return __builtin_inf();
  if (x < 25) return exp(x * x) * erfc(x) * (1 + __builtin_fma(x, x, -(x * x)));
  f64 series = 1;  // asymptotic, since erfc soon underflows
  for (int k = 8; k > 0; --k) series = 1 - series * (2 * k - 1) / (2 * x * x);
  return series * 0.56418958354775629 / x;
}

inline f32 erfinvf(f32 x) { return f32(erfinv(x)); }
inline f32 normcdfinvf(f32 p) { return f32(normcdfinv(p)); }
inline f32 erfcxf(f32 x) { return f32(erfcx(x)); }

namespace fc {

template <class To, class From>
inline To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline f32 as_f32(u32 bits) { return reinterpret<f32>(bits); }
inline f64 as_f64(u64 bits) { return reinterpret<f64>(bits); }
inline u32 bits_of(f32 x) { return reinterpret<u32>(x); }
inline u64 bits_of(f64 x) { return reinterpret<u64>(x); }
inline u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }

__attribute__((noinline)) inline void check_access(const void* address, int bytes) {
  const char* const first = static_cast<const char*>(address);
  if (u64(first) % bytes) machine->fail("a misaligned access");
  for (int i = 0; i < machine->span_count; ++i)
    if (machine->spans[i].begin <= first && first + bytes <= machine->spans[i].end) return;
  machine->fail("an access outside its tensors");
}

template <int Bytes, Caching = kKeep>
inline void read(u32* words, const void* address) {
  check_access(address, Bytes);
  words[0] = 0;
  memcpy(words, address, Bytes);
}

template <int Bytes, Caching = kKeep>
inline void write(void* address, const u32* words) {
  check_access(address, Bytes);
  memcpy(address, words, Bytes);
}

template <class T>
inline void atomic_add(T* address, T value) {
  check_access(address, sizeof(T));
  *address += value;
}

template <int N>
inline void atomic_add_vector(f32* address, const f32* values) {
  check_access(address, 4 * N);
  for (int i = 0; i < N; ++i) address[i] += values[i];
}

inline void atomic_max(i32* address, i32 value) {
  check_access(address, 4);
  if (value > *address) *address = value;
}

template <int Slot, int Bytes> inline void* shared() { return machine->shared(Slot, Bytes); }
template <class T> inline T* dynamic_shared(int offset) { return reinterpret_cast<T*>(machine->dynamic_shared + offset); }
template <class T> inline T* kept_in_register(T* pointer) { return pointer; }

// Puts off a lambda, which must hold copies of all that it uses.
template <class Work>
inline void defer(Queue queue, const Work& work) {
  static_assert(sizeof work <= kMostWorkBytes);
  machine->defer(queue, [](const void* own) { (*static_cast<const Work*>(own))(); }, &work, sizeof work);
}

// Copies `bytes` and fills up to `size` with zeros, later. Until then the destination is poisoned.
__attribute__((noinline)) inline void start_copy(void* to, const void* from, int bytes, int size) {
  __builtin_memset(to, kPoison, size);
  defer(kCopies, [=] { memcpy(__builtin_memset(to, 0, size), from, bytes); });
}

template <int Bytes>
inline void cp_async(void* to, const void* from) {
  const i64 offset = static_cast<char*>(to) - machine->dynamic_shared;
  if (offset < 0 || offset + Bytes > machine->dynamic_bytes || offset % Bytes) machine->fail("a bad copy to shared memory");
  check_access(from, Bytes);
  start_copy(to, from, Bytes, Bytes);
}

inline void prefetch(const void* address) { check_access(address, 1); }
inline void cp_async_wait_all() { machine->commit_group(kCopies), machine->wait_group(kCopies, 0); }
inline void grid_dependency_sync() {}
inline void cluster_arrive() { machine->cluster_arrive(); }
inline void cluster_wait() { machine->cluster_wait(); }
inline void mbarrier_init_expect_tx(u64* mbarrier, int bytes) { machine->mbarrier_init_expect_tx(mbarrier, bytes); }
inline void st_async(int rank, u32* slot, u32 word, u64* mbarrier) { machine->st_async(rank, slot, word, mbarrier); }
inline void mbarrier_expect_tx_again(u64* mbarrier, int bytes) { machine->mbarrier_expect_tx_again(mbarrier, bytes); }
inline void mbarrier_wait_cluster(u64* mbarrier, u32 parity = 0) { machine->mbarrier_wait_cluster(mbarrier, parity); }
inline void barrier() { machine->barrier(); }
inline u32 shuffle(u32 word, int distance) { return machine->shuffle(word, distance); }

inline f32 from_f16(u16 bits) {
  const u32 sign = u32(bits >> 15) << 31, rest = bits & 0x7fffu;
  return as_f32(sign | (rest >= 0x7c00 ? 0x7f800000u | rest << 13 : bits_of(as_f32(rest << 13) * 0x1p112f)));
}

inline u32 to_f16(f32 x) {
  const u32 sign = bits_of(x) >> 31 << 15, bits = bits_of(fabsf(x));
  if (x != x) return 0x7fff;
  if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | u32(rintf(fabsf(x) * 0x1p24f));
  return sign | (((bits + 0xfffu + (bits >> 13 & 1)) >> 13) - (112u << 10));
}

inline u32 to_f16_pair(f32 low, f32 high) { return to_f16(low) | to_f16(high) << 16; }

inline f32 flush_tiny(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }
inline f32 exp2_approx(f32 x) { return flush_tiny(exp2f(x)); }
inline f32 reciprocal_approx(f32 x) { return flush_tiny(1.0f / flush_tiny(x)); }
inline f32 tanh_approx(f32 x) { return x != x ? x : as_f32(bits_of(tanhf(x)) >> 11 << 11); }
// Off by a rounding, as the GPU's is, so that tests see where that matters.
inline f32 divide_approx(f32 a, f32 b) { return fabsf(b) > 1e-30f && fabsf(b) < 1e30f ? a * (1.0f / b) : a / b; }

// Reads a kernel's parameters from a buffer in which each is aligned as the driver would have it.
struct ParameterReader {
  const char* buffer;
  u64 offset = 0;

  template <class T>
  T next() {
    T value;
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T);
    memcpy(&value, buffer + offset, sizeof(T));
    offset += sizeof(T);
    return value;
  }
};

template <class... Parameters>
inline void call(void (*kernel)(Parameters...), const char* buffer) {
  // Braces evaluate in order, which a plain call does not promise.
  struct InOrder { InOrder(void (*function)(Parameters...), Parameters... values) { function(values...); } };
  ParameterReader reader{buffer};
  InOrder{kernel, reader.next<Parameters>()...};
}

}  // namespace fc

#define FC_ENTRY(kernel)                                                                             \
  extern "C" __attribute__((visibility("default"))) void entry(Machine* on, const char* parameters) { \
    machine = on;                                                                                    \
    fc::call(kernel, parameters);                                                                    \
  }
