// The host's twin of codegen/include/tensor_cores.cuh. Whatever is asynchronous there happens as late as it may.
#pragma once

namespace fc {

// As the emulated driver writes it.
struct TensorMap { char* address; i64 sizes[5], strides[5], box[5]; };

// A thread waits at `passed[parity]` until its second word is not 0.
struct Mbarrier {
  struct { i32 unused; u32 is_open; } passed[2];
  i16 count, missing;
  i32 bytes;

  void open(int threads) { *this = {{{0, 0}, {0, 1}}, i16(threads), i16(threads), 0}; }

  const void* phase() const { return &passed[passed[0].is_open]; }  // the one in progress

  void note(int threads, int announced) {
    missing -= threads, bytes += announced;
    if (missing < 0) machine->fail("an arrival too many at a mbarrier");
    if (!missing && !bytes) missing = count, passed[0].is_open ^= 1, passed[1].is_open ^= 1;
  }
};

constexpr int kMostBlocks = 8;
static char* memory_of[kMostBlocks];  // one cluster runs at a time
static int blocks_in_cluster = 1;

inline u32 tile_memory() { return memory_of[blockIdx.x % kMostBlocks] = machine->dynamic_shared, 0; }

template <class T>
inline T& at(u32 address, int rank = -1) {
  if (address + sizeof(T) > machine->dynamic_bytes || address % alignof(T)) machine->fail("a bad access to shared memory");
  if (rank >= blocks_in_cluster) machine->fail("an access to a block that is not there");
  char* const memory = rank < 0 ? machine->dynamic_shared : memory_of[(blockIdx.x / blocks_in_cluster * blocks_in_cluster + rank) % kMostBlocks];
  return *reinterpret_cast<T*>(memory + address);
}

struct alignas(16) Line { u16 halves[8]; };

inline void write_half(u32 to, u32 bits) { at<u16>(to) = bits; }
inline u32 read_half(u32 from) { return at<u16>(from); }
inline void write_byte(u32 to, u32 bits) { at<u8>(to) = bits; }
inline void write_word(u32 to, u32 word) { at<u32>(to) = word; }
inline u32 read_word(u32 from) { return at<u32>(from); }
inline void read_pair(u32* words, u32 from) { memcpy(words, &at<u64>(from), 8); }
inline void read_vector(u32* words, u32 from) { memcpy(words, &at<Line>(from), 16); }

inline void write_vector(u32 to, u32 a, u32 b, u32 c, u32 d) {
  const u32 words[] = {a, b, c, d};
  memcpy(&at<Line>(to), words, 16);
}

__attribute__((noinline)) inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return word;
}

inline u32 and_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }
inline void sync_warp() { shuffle(0, 0); }
inline int warp_index() { return threadIdx.x / 32; }

// What each lane of the warp has. It stays valid until the warp's next call but one.
template <class T>
inline const T* of_all_lanes(const T& own) {
  static T values[kMostBlocks][2][1024];
  static u8 turns[kMostBlocks][1024];
  T* const block = values[blockIdx.x % kMostBlocks][turns[blockIdx.x % kMostBlocks][threadIdx.x] ^= 1];
  block[threadIdx.x] = own;
  sync_warp();
  return block + threadIdx.x / 32 * 32;
}

__attribute__((noinline)) inline void cp_async_zfill(u32 to, const void* from, int bytes) {
  if (u64(from) % 16) machine->fail("a misaligned access");
  if (bytes) check_access(from, 1), check_access(static_cast<const char*>(from) + bytes - 1, 1);
  start_copy(&at<Line>(to), from, bytes, 16);
}

template <class T>
inline void cp_async_or_nans(u32 to, const T* from, int bytes, bool is_missing) {
  static const u32 ones[] = {~0u, ~0u, ~0u, ~0u};
  is_missing ? start_copy(&at<Line>(to), ones, bytes, 16) : cp_async_zfill(to, from, bytes);
}

inline void cp_async_commit_group() { machine->commit_group(kCopies); }
template <int Pending> inline void cp_async_wait_group() { machine->wait_group(kCopies, Pending); }

template <class T>
__attribute__((noinline)) u32 pair_fma(u32 a, u32 b, u32 c) {
  const auto half = [=](int shift) {
    const f64 exact = f64(decode<T>(a >> shift)) * decode<T>(b >> shift) + decode<T>(c >> shift);
    const f32 near = f32(exact);  // made odd where it is inexact, so that rounding it again rounds only once
    return near == exact || near - near != 0 ? near : as_f32((bits_of(near) - (fabs(near) > fabs(exact))) | 1);
  };
  return to_narrow_pair<T>(half(0), half(16));
}

template <class T>
__attribute__((noinline)) u32 pair_from_fp8(u32 word) { return to_f16_pair(decode<T>(word), decode<T>(word >> 8)); }

template <bool Transposed>
inline void ldmatrix(u32 (&words)[4], u32 line) {
  const Line* const lines = of_all_lanes(at<Line>(line));
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto half = [&](int l) { return u32(Transposed ? lines[8 * i + column + l].halves[row] : lines[8 * i + row].halves[column + l]); };
    words[i] = half(0) | half(1) << 16;
  }
}

inline void stmatrix(u32 line, const u32 (&words)[4]) {
  const u32* const lines = of_all_lanes(line);
  for (int i = 0; i < 4; ++i) at<u32>(lines[8 * i + threadIdx.x % 32 / 4] + threadIdx.x % 4 * 4) = words[i];
}

// Tensor cores round a sum towards zero.
inline f32 truncated(f64 x) { return fabs(f32(x)) > fabs(x) && fabs(x) < 0x1p128 ? as_f32(bits_of(f32(x)) - 1) : f32(x); }

// Tensor cores for fp8 line all addends up with the largest, and drop what lies more than 13 bits below its first.
inline f32 loose_sum(const f64* terms, int count) {
  f64 largest = 0, sum = 0;
  for (int i = 0; i < count; ++i) largest = fmax(largest, fabs(terms[i])), sum += terms[i];
  if (largest == 0 || sum - sum != 0) return f32(sum);
  const f64 unit = as_f64(bits_of(largest) >> 52 << 52) * 0x1p-13;
  for (sum = 0; count--;) sum += trunc(terms[count] / unit) * unit;
  return as_f32(bits_of(f32(sum)) >> 10 << 10);
}

template <class T, class Sum>
__attribute__((noinline)) void multiply_fragments(Sum* acc, const u32 (&left)[4], u32 right_low, u32 right_high) {
  constexpr int each = 4 / sizeof(T), bits = 8 * sizeof(T);
  struct Words { u32 left[4], right[2]; };
  const Words* const lanes = of_all_lanes(Words{{left[0], left[1], left[2], left[3]}, {right_low, right_high}});
  for (int i = 0; i < 4; ++i) {
    f64 sum = acc[i];
    for (int word = 0; word < 8; ++word) {
      const u32 a = lanes[threadIdx.x % 32 / 4 * 4 + word % 4].left[i / 2 + word / 4 * 2];
      const u32 b = lanes[(threadIdx.x % 4 * 2 + i % 2) * 4 + word % 4].right[word / 4];
      for (int k = 0; k < each; ++k) sum += f64(decode<T>(a >> k * bits)) * decode<T>(b >> k * bits);
    }
    if constexpr (is<Sum, i32>) acc[i] = i32(i64(sum));
    else acc[i] = truncated(sum);
  }
}

template <class T>
inline void mma_sync(f32* acc, const u32 (&left)[4], u32 low, u32 high) { multiply_fragments<T>(acc, left, low, high); }
inline void mma_sync_i8(i32* acc, const u32 (&left)[4], u32 low, u32 high) { multiply_fragments<i8>(acc, left, low, high); }

inline void mbarrier_init(u32 mbarrier, int count) { at<Mbarrier>(mbarrier).open(count); }
inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(u32 mbarrier) { at<Mbarrier>(mbarrier).note(1, 0); }
inline void mbarrier_arrive_expect_tx(u32 mbarrier, int bytes) { at<Mbarrier>(mbarrier).note(1, bytes); }
inline void mbarrier_arrive_remote(int rank, u32 mbarrier) { at<Mbarrier>(mbarrier, rank).note(1, 0); }

inline void mbarrier_arrive_after_copies(u32 mbarrier) {
  machine->hand_over(kCopies, at<Mbarrier>(mbarrier).phase());
  mbarrier_arrive(mbarrier);
}

inline void mbarrier_wait(u32 mbarrier, u32 parity) {
  auto* const phase = &at<Mbarrier>(mbarrier).passed[parity];
  mbarrier_wait_cluster(reinterpret_cast<u64*>(phase));
  machine->land(phase);
}

inline void cluster_barrier(int blocks) {
  static Mbarrier mbarrier = {{{0, 0}, {0, 1}}};
  blocks_in_cluster = blocks;
  if (mbarrier.missing == mbarrier.count) mbarrier.missing = mbarrier.count = blocks * blockDim.x;
  const int parity = mbarrier.passed[0].is_open;
  mbarrier.note(1, 0);
  mbarrier_wait_cluster(reinterpret_cast<u64*>(&mbarrier.passed[parity]));
}

inline u32 read_word_remote(int rank, u32 from) { return at<u32>(from, rank); }
inline void read_vector_remote(int rank, u32* words, u32 from) { memcpy(words, &at<Line>(from, rank), 16); }

inline u32 unswizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

struct Box {
  TensorMap map;
  i32 first[5];
  char* place;  // in shared memory

  Box(u32 address, int rank, const TensorMap& map, const i32 (&corner)[5]) : map(map), place(&at<char>(address, rank)) {
    if (address % 1024) machine->fail("a box that is not aligned for its swizzle");
    if (corner[0] * map.strides[0] % 16) machine->fail("a box that does not start at a multiple of 16 bytes");
    at<char>(address + bytes() - 1, rank);
    memcpy(first, corner, sizeof first);
  }

  int bytes() const { return map.box[1] * map.box[2] * 128; }

  __attribute__((noinline)) void move(bool is_store) const {
    const int size = map.strides[0];
    for (int i = 0; i < map.box[0] * map.box[1] * map.box[2]; ++i) {
      char *address = map.address, *const own = place + unswizzled(size * i);
      for (int dim = 0; dim < 5 && address; ++dim) {
        const i64 index = first[dim] + (dim == 0 ? i % map.box[0] : dim == 1 ? i / map.box[0] % map.box[1] : dim == 2 ? i / map.box[0] / map.box[1] : 0);
        address = index >= 0 && index < map.sizes[dim] ? address + index * map.strides[dim] : nullptr;
      }
      if (address) check_access(address, size), memcpy(is_store ? address : own, is_store ? own : address, size);
      else if (!is_store) __builtin_memset(own, 0, size);
    }
  }
};

template <int Sharers, class... I>
inline void tma_load(u32 place, u32 mbarrier, const TensorMap& map, I... coordinates) {
  for (int sharer = 0; sharer < Sharers; ++sharer) {
    const int rank = Sharers > 1 ? sharer : -1;
    const Box box(place, rank, map, {coordinates...});
    __builtin_memset(box.place, kPoison, box.bytes());
    defer(kTensorLoads, [box] { box.move(false); });
    machine->hand_over(kTensorLoads, at<Mbarrier>(mbarrier, rank).phase());
    at<Mbarrier>(mbarrier, rank).note(0, -box.bytes());
  }
}

template <class... I>
inline void tma_store(u32 place, const TensorMap& map, I... coordinates) {
  if (map.sizes[0] * map.strides[0] % 16) machine->fail("a box stored to lines that end within 16 bytes");
  defer(kTensorStores, [box = Box(place, -1, map, {coordinates...})] { box.move(true); });
  machine->commit_group(kTensorStores);
}

template <int Pending> inline void tma_store_wait() { machine->wait_group(kTensorStores, Pending); }
inline void prefetch_tensor_map(const TensorMap&) {}
inline void fence_proxy_async() {}
template <int> inline void setmaxnreg_dec() {}
template <int> inline void setmaxnreg_inc() {}
inline void wgmma_fence() { sync_warp(); }
inline void wgmma_commit_group() { machine->commit_group(kProducts); }
template <int Pending> inline void wgmma_wait_group() { machine->wait_group(kProducts, Pending), sync_warp(); }
template <class Sum> inline void fence_operand(Sum&) {}

template <class T, bool Transposed, int Count>
inline void read_operand(f32 (&values)[Count], u32 start, int across) {
  for (int k = 0; k < Count; ++k) {
    const u32 address = unswizzled(start + (Transposed ? across / 64 * 8192 + k * 128 + across % 64 * 2 : across * 128 + k * sizeof(T)));
    values[k] = decode<T>(sizeof(T) == 1 ? at<u8>(address) : at<u16>(address));
  }
}

template <class Left, class Right, bool LeftTransposed, bool RightTransposed, class Sum>
__attribute__((noinline)) void multiply_lines(Sum* acc, int count, u32 left, u32 right, bool adds) {
  constexpr int depth = 32 / sizeof(Left);
  f32 rows[2][depth], column[depth];
  for (int half = 0; half < 2; ++half) read_operand<Left, LeftTransposed>(rows[half], left, threadIdx.x / 32 % 4 * 16 + half * 8 + threadIdx.x % 32 / 4);
  for (int i = 0; i < count / 2; ++i) {
    read_operand<Right, RightTransposed>(column, right, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    for (int half = 0; half < 2; ++half) {
      Sum& own = acc[i / 2 * 4 + half * 2 + i % 2];
      f64 terms[depth + 1], sum = terms[depth] = adds ? own : 0;
      for (int k = 0; k < depth; ++k) sum += terms[k] = f64(rows[half][k]) * column[k];
      if constexpr (is<Sum, i32>) own = i32(i64(sum));
      else own = is_fp8<Left> ? loose_sum(terms, depth + 1) : truncated(sum);
    }
  }
}

template <class Left, class Right, bool LeftTransposed, bool RightTransposed, int Columns, class Sum>
inline void wgmma(Sum* acc, u32 left, u32 right, bool adds, u32 left_offset = 0, u32 right_offset = 0) {
  left += left_offset, right += right_offset;
  defer(kProducts, [=] { multiply_lines<Left, Right, LeftTransposed, RightTransposed>(acc, Columns / 2, left, right, adds); });
}

struct QuadWords { u32 of_lane[4][4]; };

template <class T>
__attribute__((noinline)) void multiply_words(f32* acc, int count, const QuadWords& left, u32 right, int panel_bytes) {
  for (int i = 0; i < count; ++i) {
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    f64 sum = acc[i];
    for (int k = 0; k < 16; ++k) {
      const u32 word = left.of_lane[k / 2 % 4][i / 2 % 2 + k / 8 * 2];
      sum += f64(decode<T>(word >> k % 2 * 16)) * decode<T>(at<u16>(unswizzled(right + column / 64 * panel_bytes + k * 128 + column % 64 * 2)));
    }
    acc[i] = truncated(sum);
  }
}

template <class T, int Columns, int PanelBytes>
inline void wgmma_from_registers(f32* acc, const u32* left, u32 right, u32 offset) {
  struct Words { u32 words[4]; };
  QuadWords quad;
  memcpy(&quad, of_all_lanes(Words{{left[0], left[1], left[2], left[3]}}) + threadIdx.x % 32 / 4 * 4, sizeof quad);
  defer(kProducts, [=] { multiply_words<T>(acc, Columns / 2, quad, right + offset, PanelBytes); });
}

}  // namespace fc
