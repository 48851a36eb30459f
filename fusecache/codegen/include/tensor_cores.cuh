// The GPU's own instructions that only matrix products and attention use. The emulator puts a twin in place of this file.
// Shared memory goes by its 32-bit addresses here.
#pragma once

namespace fc {

struct alignas(128) TensorMap { u64 opaque[16]; };

// Swizzling repeats every 1,024 bytes, and counts from an address that is a multiple of that.
FC_FUNCTION u32 tile_memory() { return (shared_address(dynamic_shared<u8>(0)) + 1023) & ~1023u; }

FC_FUNCTION void write_half(u32 to, u32 bits) { asm volatile("st.shared.b16 [%0], %1;" :: "r"(to), "h"(u16(bits)) : "memory"); }

FC_FUNCTION u32 read_half(u32 from) {
  u32 bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(from) : "memory");
  return bits;
}

FC_FUNCTION void write_byte(u32 to, u32 bits) { asm volatile("st.shared.b8 [%0], %1;" :: "r"(to), "r"(bits) : "memory"); }
FC_FUNCTION void write_word(u32 to, u32 word) { asm volatile("st.shared.b32 [%0], %1;" :: "r"(to), "r"(word) : "memory"); }

FC_FUNCTION u32 read_word(u32 from) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

FC_FUNCTION void write_vector(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" :: "r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

FC_FUNCTION void read_pair(u32* words, u32 from) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(from) : "memory");
}

FC_FUNCTION void read_vector(u32* words, u32 from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}

// Each hex digit of the selector names one of the eight bytes of `low` and `high`.
FC_FUNCTION u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// In one instruction, which the compiler does not find for two constants.
FC_FUNCTION u32 and_or(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

FC_FUNCTION void sync_warp() { __syncwarp(); }
// Tells the compiler that the warp agrees, so that it can use its uniform registers.
FC_FUNCTION int warp_index() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }

// What follows is from sm_80.

// Copies `bytes`, which may be 0, and fills the rest of 16 with zeros.
FC_FUNCTION void cp_async_zfill(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}

template <class T> __device__ const uint4 kOnes = {~0u, ~0u, ~0u, ~0u};

// The same, with NaNs of any narrow float in place of what `is_missing`.
template <class T>
FC_FUNCTION void cp_async_or_nans(u32 to, const T* from, int bytes, bool is_missing) {
  cp_async_zfill(to, is_missing ? static_cast<const void*>(&kOnes<T>) : from, bytes);
}

// a * b + c for two pairs of 16-bit floats at once, rounded once.
template <class T>
FC_FUNCTION u32 pair_fma(u32 a, u32 b, u32 c) {
  if constexpr (is<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The low two bytes, as a pair of f16.
template <class T>
FC_FUNCTION u32 pair_from_fp8(u32 word) {
  if constexpr (is<T, f8e5m2>) return permute_bytes(word, 0, 0x1404);
  else if constexpr (FC_HAS_FP8) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(u16(word)));
  else word = to_f16_pair(decode<T>(word), decode<T>(word >> 8));
  return word;
}

FC_FUNCTION void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> FC_FUNCTION void cp_async_wait_group() { asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory"); }

#define FC_LDMATRIX(how)                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(line) : "memory")

// Four matrices of 8 x 8. Each lane names one of their 32 lines, and gets two neighbours of each matrix.
template <bool Transposed>
FC_FUNCTION void ldmatrix(u32 (&words)[4], u32 line) {
  if constexpr (Transposed) FC_LDMATRIX(".trans");
  else FC_LDMATRIX("");
}

#define FC_MMA(type)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                                    \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))

// Adds the product of 16 x 16 and 16 x 8.
template <class T>
FC_FUNCTION void mma_sync(f32* acc, const u32 (&left)[4], u32 right_low, u32 right_high) {
  if constexpr (is<T, bf16>) FC_MMA("bf16");
  else FC_MMA("f16");
}

// Adds the product of 16 x 32 and 32 x 8.
FC_FUNCTION void mma_sync_i8(i32* acc, const u32 (&left)[4], u32 right_low, u32 right_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// What follows is from sm_90, and from `setmaxnreg` on for sm_90a.

FC_FUNCTION void stmatrix(u32 line, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(line), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// The mbarrier's phase completes once `count` threads have arrived and the expected TMA bytes have landed.
FC_FUNCTION void mbarrier_init(u32 mbarrier, int count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(mbarrier), "r"(count) : "memory"); }
FC_FUNCTION void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;\n\tfence.proxy.async.shared::cta;" ::: "memory"); }
FC_FUNCTION void mbarrier_arrive(u32 mbarrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(mbarrier) : "memory"); }

FC_FUNCTION void mbarrier_arrive_expect_tx(u32 mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(mbarrier), "r"(bytes) : "memory");
}

// Arrives once this thread's `cp.async` copies so far have landed.
FC_FUNCTION void mbarrier_arrive_after_copies(u32 mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(mbarrier) : "memory");
}

FC_FUNCTION u32 map_to_block(int rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

FC_FUNCTION void mbarrier_arrive_remote(int rank, u32 mbarrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(map_to_block(rank, mbarrier)) : "memory");
}

// Waits while the phase in progress has this parity.
FC_FUNCTION void mbarrier_wait(u32 mbarrier, u32 parity) {
  asm volatile("{ .reg .pred done;\n\tagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n\t@!done bra again; }"
               :: "r"(mbarrier), "r"(parity) : "memory");
}

// All threads of the cluster meet. Only the emulator needs its number of blocks.
FC_FUNCTION void cluster_barrier(int) { asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory"); }

FC_FUNCTION u32 read_word_remote(int rank, u32 from) {
  u32 word;
  asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(word) : "r"(map_to_block(rank, from)) : "memory");
  return word;
}

FC_FUNCTION void read_vector_remote(int rank, u32* words, u32 from) {
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(map_to_block(rank, from)) : "memory");
}

FC_FUNCTION void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

#define FC_BOX(rank, text) \
  asm volatile("cp.async.bulk.tensor." rank "d" text :: "r"(place), "l"(&map), "r"(mbarrier), "h"(u16((1 << Sharers) - 1)), \
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory")
#define FC_BOX_OF_RANK(before, after)                                         \
  const i32 at[5] = {coordinates...};                                         \
  if constexpr (sizeof...(I) == 2) FC_BOX("2", before "%4, %5" after);        \
  else if constexpr (sizeof...(I) == 3) FC_BOX("3", before "%4, %5, %6" after); \
  else if constexpr (sizeof...(I) == 4) FC_BOX("4", before "%4, %5, %6, %7" after); \
  else FC_BOX("5", before "%4, %5, %6, %7, %8" after)
#define FC_INTO_SHARED ".shared::cluster.global.mbarrier::complete_tx::bytes"

// Copies the map's box to `place` in the cluster's first `Sharers` blocks. What is outside the tensor comes as zeros.
template <int Sharers, class... I>
FC_FUNCTION void tma_load(u32 place, u32 mbarrier, const TensorMap& map, I... coordinates) {
  if constexpr (Sharers == 1) {
    FC_BOX_OF_RANK(FC_INTO_SHARED " [%0], [%1, {", "}], [%2];");
  } else {
    FC_BOX_OF_RANK(FC_INTO_SHARED ".multicast::cluster [%0], [%1, {", "}], [%2], %3;");
  }
}

template <class... I>
FC_FUNCTION void tma_store(u32 place, const TensorMap& map, I... coordinates) {
  constexpr int Sharers = 1, mbarrier = 0;
  FC_BOX_OF_RANK(".global.shared::cta.bulk_group [%1, {", "}], [%0];");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the last `Pending` of this thread's TMA stores have read their shared memory.
template <int Pending> FC_FUNCTION void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory"); }
FC_FUNCTION void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int Count> FC_FUNCTION void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count)); }
template <int Count> FC_FUNCTION void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count)); }

FC_FUNCTION void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FC_FUNCTION void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> FC_FUNCTION void wgmma_wait_group() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory"); }

// Keeps the compiler from reading an accumulator before the wait for its wgmma.
FC_FUNCTION void fence_operand(f32& value) { asm volatile("" : "+f"(value) :: "memory"); }
FC_FUNCTION void fence_operand(i32& value) { asm volatile("" : "+r"(value) :: "memory"); }
FC_FUNCTION void fence_operand(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }

// The matrix descriptor of a wgmma operand: lines of 128 swizzled bytes, in groups of 8, and transposed in panels of 64.
// An `offset` that is known when compiling costs one addition. As part of `address` it would cost four instructions.
FC_FUNCTION u64 smem_descriptor(u32 address, u32 offset, u32 panel_bytes = 8192) {
  return u64(1) << 62 | u64(1024 >> 4) << 32 | ((panel_bytes >> 4) << 16 | (address & 0x3ffff) >> 4) + (offset >> 4);
}

// The first so many accumulators: as operands of an `asm`, and by their numbers in its text.
#define FC_EIGHT(as, i) as(acc[i]), as(acc[i + 1]), as(acc[i + 2]), as(acc[i + 3]), as(acc[i + 4]), as(acc[i + 5]), as(acc[i + 6]), as(acc[i + 7])
#define FC_ACC_8(as) FC_EIGHT(as, 0)
#define FC_ACC_16(as) FC_ACC_8(as), FC_EIGHT(as, 8)
#define FC_ACC_24(as) FC_ACC_16(as), FC_EIGHT(as, 16)
#define FC_ACC_32(as) FC_ACC_24(as), FC_EIGHT(as, 24)
#define FC_ACC_40(as) FC_ACC_32(as), FC_EIGHT(as, 32)
#define FC_ACC_48(as) FC_ACC_40(as), FC_EIGHT(as, 40)
#define FC_ACC_56(as) FC_ACC_48(as), FC_EIGHT(as, 48)
#define FC_ACC_64(as) FC_ACC_56(as), FC_EIGHT(as, 56)
#define FC_ACC_72(as) FC_ACC_64(as), FC_EIGHT(as, 64)
#define FC_ACC_80(as) FC_ACC_72(as), FC_EIGHT(as, 72)
#define FC_ACC_88(as) FC_ACC_80(as), FC_EIGHT(as, 80)
#define FC_ACC_96(as) FC_ACC_88(as), FC_EIGHT(as, 88)
#define FC_ACC_104(as) FC_ACC_96(as), FC_EIGHT(as, 96)
#define FC_ACC_112(as) FC_ACC_104(as), FC_EIGHT(as, 104)
#define FC_ACC_120(as) FC_ACC_112(as), FC_EIGHT(as, 112)
#define FC_ACC_128(as) FC_ACC_120(as), FC_EIGHT(as, 120)
#define FC_TEXT_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FC_TEXT_16 FC_TEXT_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FC_TEXT_24 FC_TEXT_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FC_TEXT_32 FC_TEXT_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FC_TEXT_40 FC_TEXT_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FC_TEXT_48 FC_TEXT_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FC_TEXT_56 FC_TEXT_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FC_TEXT_64 FC_TEXT_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FC_TEXT_72 FC_TEXT_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FC_TEXT_80 FC_TEXT_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FC_TEXT_88 FC_TEXT_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FC_TEXT_96 FC_TEXT_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FC_TEXT_104 FC_TEXT_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FC_TEXT_112 FC_TEXT_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FC_TEXT_120 FC_TEXT_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FC_TEXT_128 FC_TEXT_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

// With FC_SYNCHRONOUS_WGMMA each one is over when its `asm` is, so nothing that the compiler does can touch it in flight.
#ifdef FC_SYNCHRONOUS_WGMMA
#define FC_ISSUE(wgmma) "wgmma.fence.sync.aligned;\n\t" wgmma "\n\twgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 0;"
#else
#define FC_ISSUE(wgmma) wgmma
#endif

#define FC_WGMMA_OF(types, as, more, columns, count, descriptors, adds_at)                                             \
  asm volatile(FC_ISSUE("{ .reg .pred adds; setp.ne.b32 adds, " adds_at ", 0;\n\t"                                     \
                        "wgmma.mma_async.sync.aligned.m64n" #columns types " {" FC_TEXT_##count "}, " descriptors ", adds" more "; }") \
               : FC_ACC_##count(as)                                                                                    \
               : "l"(smem_descriptor(left, left_offset)), "l"(smem_descriptor(right, right_offset)), "r"(u32(adds)), "n"(int(LeftTransposed)), "n"(int(RightTransposed)))
#define FC_WGMMA(transposes, columns, ...)                                                                                        \
  if constexpr (Columns != columns) {}                                                                                            \
  else if constexpr (is<Left, bf16>) FC_WGMMA_OF("k16.f32.bf16.bf16", "+f", ", 1, 1, " transposes, columns, __VA_ARGS__);         \
  else if constexpr (is<Left, f16>) FC_WGMMA_OF("k16.f32.f16.f16", "+f", ", 1, 1, " transposes, columns, __VA_ARGS__);            \
  else if constexpr (is<Left, i8>) FC_WGMMA_OF("k32.s32.s8.s8", "+r", "", columns, __VA_ARGS__);                                  \
  else if constexpr (is<Left, f8e4m3> && is<Right, f8e4m3>) FC_WGMMA_OF("k32.f32.e4m3.e4m3", "+f", ", 1, 1", columns, __VA_ARGS__); \
  else if constexpr (is<Left, f8e4m3>) FC_WGMMA_OF("k32.f32.e4m3.e5m2", "+f", ", 1, 1", columns, __VA_ARGS__);                    \
  else if constexpr (is<Right, f8e4m3>) FC_WGMMA_OF("k32.f32.e5m2.e4m3", "+f", ", 1, 1", columns, __VA_ARGS__);                   \
  else FC_WGMMA_OF("k32.f32.e5m2.e5m2", "+f", ", 1, 1", columns, __VA_ARGS__)

// Starts a warpgroup's product of 64 lines and `Columns` lines in shared memory, over 32 bytes of each.
template <class Left, class Right, bool LeftTransposed, bool RightTransposed, int Columns, class Sum>
FC_FUNCTION void wgmma(Sum* acc, u32 left, u32 right, bool adds, u32 left_offset = 0, u32 right_offset = 0) {
  static_assert(Columns % 16 == 0 && Columns >= 32 && Columns <= 256);
  FC_WGMMA("%19, %20", 32, 16, "%16, %17", "%18");
  FC_WGMMA("%27, %28", 48, 24, "%24, %25", "%26");
  FC_WGMMA("%35, %36", 64, 32, "%32, %33", "%34");
  FC_WGMMA("%43, %44", 80, 40, "%40, %41", "%42");
  FC_WGMMA("%51, %52", 96, 48, "%48, %49", "%50");
  FC_WGMMA("%59, %60", 112, 56, "%56, %57", "%58");
  FC_WGMMA("%67, %68", 128, 64, "%64, %65", "%66");
  FC_WGMMA("%75, %76", 144, 72, "%72, %73", "%74");
  FC_WGMMA("%83, %84", 160, 80, "%80, %81", "%82");
  FC_WGMMA("%91, %92", 176, 88, "%88, %89", "%90");
  FC_WGMMA("%99, %100", 192, 96, "%96, %97", "%98");
  FC_WGMMA("%107, %108", 208, 104, "%104, %105", "%106");
  FC_WGMMA("%115, %116", 224, 112, "%112, %113", "%114");
  FC_WGMMA("%123, %124", 240, 120, "%120, %121", "%122");
  FC_WGMMA("%131, %132", 256, 128, "%128, %129", "%130");
}

#define FC_WGMMA_FROM_REGISTERS_OF(type, columns, count, operands)                                                              \
  asm volatile(FC_ISSUE("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" FC_TEXT_##count "}, " operands ", 1, 1, 1, 1;") \
               : FC_ACC_##count("+f") : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(smem_descriptor(right, offset, PanelBytes)))
#define FC_WGMMA_FROM_REGISTERS(columns, ...)                                              \
  if constexpr (Columns != columns) {}                                                     \
  else if constexpr (is<T, bf16>) FC_WGMMA_FROM_REGISTERS_OF("bf16", columns, __VA_ARGS__); \
  else FC_WGMMA_FROM_REGISTERS_OF("f16", columns, __VA_ARGS__)

// Starts adding the product of 64 x 16 in registers, laid out as for `mma_sync`, and a transposed operand of 16 lines.
template <class T, int Columns, int PanelBytes>
FC_FUNCTION void wgmma_from_registers(f32* acc, const u32* left, u32 right, u32 offset) {
  static_assert(Columns == 80 || (Columns % 32 == 0 && Columns != 224));
  FC_WGMMA_FROM_REGISTERS(32, 16, "{%16, %17, %18, %19}, %20");
  FC_WGMMA_FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36");
  FC_WGMMA_FROM_REGISTERS(80, 40, "{%40, %41, %42, %43}, %44");
  FC_WGMMA_FROM_REGISTERS(96, 48, "{%48, %49, %50, %51}, %52");
  FC_WGMMA_FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68");
  FC_WGMMA_FROM_REGISTERS(160, 80, "{%80, %81, %82, %83}, %84");
  FC_WGMMA_FROM_REGISTERS(192, 96, "{%96, %97, %98, %99}, %100");
  FC_WGMMA_FROM_REGISTERS(256, 128, "{%128, %129, %130, %131}, %132");
}

}  // namespace fc
