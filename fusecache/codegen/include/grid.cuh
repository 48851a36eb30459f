// The GPU's own instructions for scans, sorts and histograms. The emulator has a twin of this file.
#pragma once

namespace fc {

// The whole warp must call these five.
FC_FUNCTION u32 word_from_lane(u32 word, int lane) { return __shfl_sync(0xffffffffu, word, lane); }
FC_FUNCTION u32 ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }
FC_FUNCTION void warp_barrier() { __syncwarp(); }

FC_FUNCTION u32 least_in_warp(u32 word) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(0xffffffffu, word);
#else
  for (int distance = 1; distance < 32; distance *= 2) word = min(word, shuffle(word, distance));
  return word;
#endif
}

// The lanes that have the same byte. In C++ this takes twice the instructions.
FC_FUNCTION u32 peers_of(u32 byte) {
  u32 peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < 8; ++bit) {
    u32 lanes;
    asm volatile("{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;\n\t"
                 "vote.sync.ballot.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0; }" : "=&r"(lanes) : "r"(byte), "r"(1u << bit));
    peers &= lanes;
  }
  return peers;
}

// Adding zero turns -0.0 into 0.0. PTX leaves the bits of a NaN sum open, but `max.NaN` gives 0x7fffffff.
FC_FUNCTION f32 canonical(f32 x) {
#if __CUDA_ARCH__ >= 800
  asm("add.rn.f32 %0, %0, 0f00000000;\n\tmax.NaN.f32 %0, %0, 0fFF800000;" : "+f"(x));
#else
  asm("{ .reg .pred nan; setp.nan.f32 nan, %0, %0; add.rn.f32 %0, %0, 0f00000000;\n\t"
      "@nan mov.b32 %0, 0f7FFFFFFF; }" : "+f"(x));
#endif
  return x;
}

// The same word, which the compiler cannot know.
FC_FUNCTION u32 opaque(u32 word) {
  asm volatile("" : "+r"(word));
  return word;
}

FC_FUNCTION u32 byte_of(u32 word, int position) { return __byte_perm(word, 0, 0x4440 + position); }
FC_FUNCTION int lowest_one(u32 word) { return __ffs(word) - 1; }
FC_FUNCTION int count_ones(u32 word) { return __popc(word); }
FC_FUNCTION void add_shared(u32* address, u32 value) { atomicAdd(address, value); }
FC_FUNCTION u32 fetch_add_shared(u32* address, u32 value) { return atomicAdd(address, value); }
FC_FUNCTION u32 fetch_add(u32* address, u32 value) { return atomicAdd(address, value); }
FC_FUNCTION u64 fetch_add(u64* address, u64 value) { return atomicAdd(address, value); }
FC_FUNCTION void fence() { __threadfence(); }

// A word that blocks pass to each other. It arrives whole, and orders no other access.
FC_FUNCTION void publish(u32* address, u32 word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" :: "l"(address), "r"(word) : "memory");
}

// For a word whose neighbours other blocks write and watch. With a store here, a long scan takes 12% longer on an H100.
FC_FUNCTION void publish_among_others(u64* address, u64 word) { atomicExch(address, word); }

FC_FUNCTION u32 peek(const u32* address) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

FC_FUNCTION u64 peek(const u64* address) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

// Two words at a multiple of 16 bytes. Each arrives whole.
FC_FUNCTION void peek_pair(u64* words, const u64* address) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(words[0]), "=l"(words[1]) : "l"(address) : "memory");
}

// Later accesses see whatever was written before the word was released.
FC_FUNCTION u32 acquire(const u32* address) {
  u32 word;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

FC_FUNCTION void release_increment(u32* address) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(address) : "memory");
}

// Between two looks at a word that another block has yet to write.
FC_FUNCTION void pause() { __nanosleep(20); }

// An item in the workspace.
template <class Item> FC_FUNCTION Item& element(Item* address) { return *address; }

}  // namespace fc
