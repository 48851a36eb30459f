// The only code that uses the GPU's own instructions.
#pragma once

#define FC_FUNCTION __device__ __forceinline__
#define FC_CALLED __device__ __noinline__  // for what seldom runs, and is slow to compile many times
#define FC_HAS_FP8 (__CUDA_ARCH__ >= 890)

namespace fc {

FC_FUNCTION f32 as_f32(u32 bits) { return __uint_as_float(bits); }
FC_FUNCTION f64 as_f64(u64 bits) { return __longlong_as_double(bits); }
FC_FUNCTION u32 bits_of(f32 x) { return __float_as_uint(x); }
FC_FUNCTION u64 bits_of(f64 x) { return __double_as_longlong(x); }
FC_FUNCTION u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

#define FC_READ16(how)                                         \
  asm volatile("ld.global" how ".v4.b32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(address) : "memory")
#define FC_WRITE16(how)                                        \
  asm volatile("st.global" how ".v4.b32 [%4], {%0, %1, %2, %3};" \
               :: "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(address) : "memory")
#define FC_WRITE8(how) \
  asm volatile("st.global" how ".v2.b32 [%2], {%0, %1};" :: "r"(words[0]), "r"(words[1]), "l"(address) : "memory")

template <int Bytes> using Word = typename Choose<Bytes == 4, u32, typename Choose<Bytes == 2, u16, u8>::type>::type;

// These two move 1, 2, 4, 8 or 16 bytes of global memory, at an address that is a multiple of that.
template <int Bytes, Caching How = kKeep>
FC_FUNCTION void read(u32* words, const void* address) {
  if constexpr (Bytes == 16 && How == kEvict) {
    FC_READ16(".cs");
  } else if constexpr (Bytes == 16 && How == kWithNeighbours && __CUDA_ARCH__ >= 800) {
    FC_READ16(".L2::256B");
  } else if constexpr (Bytes == 16 && How == kPastL1 && __CUDA_ARCH__ >= 800) {
    FC_READ16(".L1::no_allocate.L2::128B");
  } else if constexpr (Bytes == 16) {
    const uint4 v = *static_cast<const uint4*>(address);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (Bytes == 8) {
    const uint2 v = *static_cast<const uint2*>(address);
    words[0] = v.x, words[1] = v.y;
  } else {
    words[0] = *static_cast<const Word<Bytes>*>(address);
  }
}

// Vectors are written in PTX, since the compiler takes the store of a `uint4` apart in some kernels.
template <int Bytes, Caching How = kKeep>
FC_FUNCTION void write(void* address, const u32* words) {
  if constexpr (Bytes == 16 && How == kEvict) FC_WRITE16(".cs");
  else if constexpr (Bytes == 16) FC_WRITE16("");
  else if constexpr (Bytes == 8 && How == kEvict) FC_WRITE8(".cs");
  else if constexpr (Bytes == 8) FC_WRITE8("");
  else *static_cast<Word<Bytes>*>(address) = Word<Bytes>(words[0]);
}

FC_FUNCTION void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

template <class T>
FC_FUNCTION void atomic_add(T* address, T value) {
  if constexpr (is<T, i64>) atomicAdd(reinterpret_cast<u64*>(address), u64(value));
  else atomicAdd(address, value);
}

// One instruction from sm_90 on. Each element's addition is atomic by itself.
template <int N>
FC_FUNCTION void atomic_add_vector(f32* address, const f32* values) {
  if constexpr (N == 4 && __CUDA_ARCH__ >= 900) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(address + i, values[i]);
  }
}

FC_FUNCTION void atomic_max(i32* address, i32 value) { atomicMax(address, value); }

// One array of the block's shared memory for each Slot.
template <int Slot, int Bytes>
FC_FUNCTION void* shared() {
  __shared__ __align__(16) u8 memory[Bytes];
  return memory;
}

template <class T>
FC_FUNCTION T* dynamic_shared(int offset) {
  extern __shared__ __align__(16) u8 dynamic_memory[];
  return reinterpret_cast<T*>(dynamic_memory + offset);
}

FC_FUNCTION u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The same pointer into shared memory. The compiler cannot work it out again in a loop, from slow special registers.
template <class T>
FC_FUNCTION T* kept_in_register(T* pointer) {
  u32 address = shared_address(pointer);
  asm volatile("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. From sm_80.
template <int Bytes>
FC_FUNCTION void cp_async(void* to, const void* from) {
  const u32 address = shared_address(to);
  if constexpr (Bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(address), "l"(from), "n"(Bytes) : "memory");
}

FC_FUNCTION void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// What follows, up to the barrier, is from sm_90.

// Programmatic dependent launch. The next kernel is let go only after the wait, so it never runs beside the one before this.
FC_FUNCTION void grid_dependency_sync() {
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
}

FC_FUNCTION void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FC_FUNCTION void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Sets up an mbarrier to count the bytes that other blocks of the cluster send. One thread calls it, before a cluster barrier.
FC_FUNCTION void mbarrier_init_expect_tx(u64* mbarrier, int bytes) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n\t"
               "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n\t"
               "fence.mbarrier_init.release.cluster;" :: "r"(shared_address(mbarrier)), "r"(bytes) : "memory");
}

// Starts its next phase.
FC_FUNCTION void mbarrier_expect_tx_again(u64* mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared_address(mbarrier)), "r"(bytes) : "memory");
}

// Stores a word in the shared memory of block `rank`, at the place that `slot` is in this block's.
FC_FUNCTION void st_async(int rank, u32* slot, u32 word, u64* mbarrier) {
  asm volatile("{ .reg .b32 slot, mbarrier;\n\t"
               "mapa.shared::cluster.u32 slot, %0, %2;\n\tmapa.shared::cluster.u32 mbarrier, %1, %2;\n\t"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [mbarrier]; }"
               :: "r"(shared_address(slot)), "r"(shared_address(mbarrier)), "r"(rank), "r"(word) : "memory");
}

// `st.async` releases at cluster scope. This acquires there for shared memory alone: a full acquire would drop the L1.
FC_FUNCTION void mbarrier_wait_cluster(u64* mbarrier, u32 parity) {
  for (u32 is_full = 0; !is_full;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2;\n\t"
                 "selp.b32 %0, 1, 0, p; }" : "=r"(is_full) : "r"(shared_address(mbarrier)), "r"(parity) : "memory");
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

FC_FUNCTION void barrier() { __syncthreads(); }

// The word of the lane whose number differs by the bits of `distance`. The whole warp must call it.
FC_FUNCTION u32 shuffle(u32 word, int distance) { return __shfl_xor_sync(0xffffffffu, word, distance); }

FC_FUNCTION f32 from_f16(u16 bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// These round two values at once, and put the first in the low bits.
FC_FUNCTION u32 to_f16_pair(f32 low, f32 high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %2; cvt.rn.f16.f32 b, %1; mov.b32 %0, {a, b}; }"
      : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

#if __CUDA_ARCH__ >= 800
#define FC_HAS_BF16 1
FC_FUNCTION u32 to_bf16_pair(f32 low, f32 high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FC_FUNCTION f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FC_FUNCTION f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#if FC_HAS_FP8
template <class T>
FC_FUNCTION u32 to_fp8_pair(f32 low, f32 high) {
  u16 pair;
  if constexpr (is<T, f8e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

// These two are within 2 ulps, and give 0 for a result below 2^-126.
FC_FUNCTION f32 exp2_approx(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FC_FUNCTION f32 reciprocal_approx(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FC_FUNCTION f32 tanh_approx(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulps over the whole range.
FC_FUNCTION f32 divide_approx(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace fc
