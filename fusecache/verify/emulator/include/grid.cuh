// The host's twin of codegen/include/grid.cuh.
#pragma once

namespace fc {

inline u32 word_from_lane(u32 word, int lane) { return shuffle(word, (lane ^ threadIdx.x) % 32); }
inline void warp_barrier() { shuffle(0, 0); }

inline u32 lanes_with(u32 wanted, u32 own) {
  static u32 words[1024];  // one block runs at a time
  words[threadIdx.x] = own;
  warp_barrier();
  const u32* const warp = words + threadIdx.x / 32 * 32;
  u32 lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= u32(warp[lane] == wanted) << lane;
  warp_barrier();
  return lanes;
}

inline u32 ballot(bool vote) { return lanes_with(true, vote); }
inline u32 peers_of(u32 byte) { return lanes_with(u8(byte), u8(byte)); }

inline u32 least_in_warp(u32 word) {
  for (int distance = 1; distance < 32; distance *= 2) word = minimum(word, shuffle(word, distance));
  return word;
}

template <class Item>
inline Item& element(Item* address) {
  check_access(address, alignof(Item));
  check_access(reinterpret_cast<const char*>(address + 1) - 1, 1);
  return *address;
}

inline f32 canonical(f32 x) { return x != x ? as_f32(0x7fffffff) : x + 0.0f; }
inline u32 opaque(u32 word) { return word; }
inline u32 byte_of(u32 word, int position) { return u8(word >> 8 * position); }
inline int lowest_one(u32 word) { return __builtin_ctz(word); }
inline int count_ones(u32 word) { return __builtin_popcount(word); }
inline u32 fetch_add_shared(u32* address, u32 value) { return (*address += value) - value; }
inline void add_shared(u32* address, u32 value) { *address += value; }
inline u32 fetch_add(u32* address, u32 value) { return (element(address) += value) - value; }
inline u64 fetch_add(u64* address, u64 value) { return (element(address) += value) - value; }
inline void fence() {}
inline void publish(u32* address, u32 word) { element(address) = word; }
inline void publish_among_others(u64* address, u64 word) { element(address) = word; }
template <class Word> inline Word peek(const Word* address) { return element(address); }
inline void peek_pair(u64* words, const u64* address) { read<16>(reinterpret_cast<u32*>(words), address); }
inline u32 acquire(const u32* address) { return element(address); }
inline void release_increment(u32* address) { ++element(address); }

// Blocks run one after another, so each with an earlier ticket has ended. A wait could hang a GPU.
inline void pause() { machine->fail("a wait for something that no earlier block has written"); }

}  // namespace fc
