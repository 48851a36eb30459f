// A ring of stages between the producer, which loads a matrix product's operands, and the consumer warpgroups.
//
// Each stage has two mbarriers. `full` completes when its bytes have landed, and `empty` when every warp that reads it is
// done, in all the blocks that the producer multicasts to. Every thread keeps its own count of the stage and its phase.
#pragma once

#include "tiles.cuh"

namespace fc {

// How stages are filled. One thread loads by TMA, and the producer's whole warpgroup copies or computes.
template <bool Loads, bool Copies, bool Computes, int Registers>
struct Producer {
  static constexpr int kArrivals = Loads + 128 * (Copies + Computes), kRegisters = Registers;
  static constexpr bool kLoads = Loads, kCopies = Copies, kComputes = Computes;
};

// The scales of one stage: of a thread's two rows in each block, and of each piece of the columns.
template <int Blocks, int Pieces> struct Scales { f32 left[Blocks][2], right[Pieces]; };

template <class Left, class Right, int TileM, int TileN, int Products, bool LeftTransposed, bool RightTransposed, int RingBytes,
          int Cluster, bool Pingpong, class Fills>
struct Pipeline {
  using Sum = SumOf<Left>;
  static constexpr int kConsumers = Pingpong || TileM > 64 ? 2 : 1, kReaders = Pingpong ? 1 : kConsumers, kTileK = 128 / sizeof(Left);
  static constexpr int kMostStages = 16, kSlabBytes = 16 * 128, kMbarrierBytes = 24;

  const u32 memory = tile_memory(), block;
  const int warp = warp_index(), splits;
  int first_step, end_step;
  const int height, width, stages;  // constants, unless the tile is fitted to the call
  u32 stage = 0, phase = 0, turn = 0, slabs = 0;

  // `splits` is a power of two, and no more than `steps`.
  FC_FUNCTION Pipeline(u32 block, int steps, int splits, int height, int width, int stages)
      : block(block), splits(splits), first_step(i64(steps) * part() / splits), end_step(i64(steps) * (part() + 1) / splits),
        height(height), width(width), stages(stages) {
    if (threadIdx.x == 0) {
      for (int i = 0; i < stages; ++i) mbarrier_init(full(i), Fills::kArrivals), mbarrier_init(empty(i), 4 * kReaders * Cluster);
      for (int group = 0; group < 2 * Pingpong; ++group) mbarrier_init(turn_of(group), 4);
      fence_mbarrier_init();
    }
    sync_warp();
    if constexpr (Cluster > 1) cluster_barrier(Cluster);
    else barrier();
  }

  FC_FUNCTION void take_band(int start, int stop) { first_step = start / kTileK, end_step = stop / kTileK; }
  FC_FUNCTION int rank() const { return block % Cluster; }
  FC_FUNCTION int part() const { return block & (splits - 1); }
  FC_FUNCTION int first_tile() const { return block / Cluster / splits; }
  FC_FUNCTION int warpgroup() const { return warp / 4; }
  FC_FUNCTION int group_row() const { return Pingpong ? 0 : warpgroup() * (TileM / kConsumers); }
  FC_FUNCTION int warp_row() const { return group_row() + warp % 4 * 16; }
  FC_FUNCTION bool is_producer() const { return warpgroup() == kConsumers; }
  FC_FUNCTION bool is_producer_warp() const { return warp == 4 * kConsumers; }
  FC_FUNCTION bool is_producer_thread() const { return threadIdx.x == 128 * kConsumers; }

  FC_FUNCTION u32 lines(int first) const { return memory + (stage * (height + Products * width) + first) * 128; }
  FC_FUNCTION u32 slab(int number) const { return memory + RingBytes + number * kSlabBytes; }
  FC_FUNCTION u32 full(int number) const { return slab(8 * kConsumers) + number * kMbarrierBytes; }
  FC_FUNCTION u32 empty(int number) const { return full(kMostStages + number); }
  FC_FUNCTION u32 turn_of(int group) const { return full(2 * kMostStages + group); }

  FC_FUNCTION void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  // No block may end while another can still reach its shared memory.
  FC_FUNCTION void leave() const {
    sync_warp();
    if (Cluster * splits > 1) cluster_barrier(Cluster * splits);
  }

  FC_FUNCTION void start_producer() const {
    if constexpr (kConsumers == 2) setmaxnreg_dec<Fills::kRegisters>();
  }

  FC_FUNCTION void acquire_stage(int lines_by_tma) const {
    mbarrier_wait(empty(stage), phase ^ 1);
    if (Fills::kLoads && (Fills::kArrivals == 1 || is_producer_thread())) mbarrier_arrive_expect_tx(full(stage), 128 * lines_by_tma);
  }

  FC_FUNCTION void publish_stage() {
    if constexpr (Fills::kCopies) mbarrier_arrive_after_copies(full(stage));
    if constexpr (Fills::kComputes) fence_proxy_async(), mbarrier_arrive(full(stage));
    advance();
  }

  // Of an operand that a cluster shares, each block loads a part for all.
  template <bool Transposed, int Side, int Sharers, class... I>
  FC_FUNCTION void load(u32 to, const TensorMap& map, int first, int step, I... batch) const {
    const int own = Sharers > 1 ? rank() * ((Transposed ? 64 : Side) / Sharers) : 0;
    if constexpr (Transposed) {
#pragma unroll
      for (int panel = 0; panel < Side; panel += 64)
        tma_load<Sharers>(to + (panel + own) * 128, full(stage), map, first + panel, step * 64 + own, batch...);
    } else {
      tma_load<Sharers>(to + own * 128, full(stage), map, step * kTileK, first + own, batch...);
    }
  }

  template <class... I>
  FC_FUNCTION void load_left(const TensorMap& map, I... at) const { load<LeftTransposed, TileM, 1>(lines(0), map, at...); }

  template <int Product, class... I>
  FC_FUNCTION void load_right(const TensorMap& map, I... at) const {
    load<RightTransposed, TileN, Cluster>(lines(height + Product * TileN), map, at...);
  }

  FC_FUNCTION void finish_producer() const {
    for (int meeting = 0; meeting < 2 && splits > 1; ++meeting) leave();  // those of `gather`
    leave();
  }

  FC_FUNCTION void skip_a_tile() {
    const u32 ahead = stage + end_step - first_step;
    stage = ahead % stages, phase ^= ahead / stages % 2;
  }

  FC_FUNCTION void start_consumer() {
    if constexpr (kConsumers == 2) setmaxnreg_inc<(504 - Fills::kRegisters) / 2>();
    if (Pingpong && warpgroup()) skip_a_tile();
  }

  FC_FUNCTION void release(int number) const {
    const int lane = threadIdx.x % 32;
    if (Cluster == 1 && lane == 0) mbarrier_arrive(empty(number));
    if (Cluster > 1 && lane < Cluster) mbarrier_arrive_remote(lane, empty(number));
  }

  // `cp.async` writes as ordinary stores do, and its thread has gone on before it could put a fence after them.
  FC_FUNCTION void await_stage() const {
    mbarrier_wait(full(stage), phase);
    if constexpr (Fills::kCopies) fence_proxy_async();
  }

  // For a warpgroup that has no rows in the tile.
  FC_FUNCTION void pass_tile() {
    for (int step = first_step; step < end_step; ++step) mbarrier_wait(full(stage), phase), sync_warp(), release(stage), advance();
  }

  // Tensor cores for fp8 keep few bits of a sum, so each stage's is made apart, scaled, and added in f32.
  // One warpgroup adds while the other multiplies.
  template <int Pieces, int Blocks, int Count, class ScalesAt>
  FC_FUNCTION void multiply_and_promote(f32 (&acc)[Blocks][Count], ScalesAt scales_at) {
    constexpr int count = Count / Pieces;
    Scales<Blocks, Pieces> next;
    scales_at(next, first_step);
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      const Scales<Blocks, Pieces> scales = next;
      scales_at(next, minimum(step + 1, end_step - 1));
      await_stage();
#pragma unroll
      for (int i = 0; i < Blocks * Pieces; ++i) {
        const int block = i / Pieces, piece = i % Pieces;
        f32 part[count];
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; ++k)
          wgmma<Left, Right, false, false, 2 * count>(part, lines(group_row() + block * 64) + k * 32, lines(TileM + piece * 2 * count) + k * 32, k > 0);
        wgmma_commit_group();
        wgmma_wait_group<0>();
        if (i == Blocks * Pieces - 1) release(stage);
#pragma unroll
        for (int j = 0; j < count; ++j) {
          fence_operand(part[j]);
          acc[block][piece * count + j] += part[j] * (scales.left[block][j / 2 % 2] * scales.right[piece]);
        }
#pragma unroll
        for (int j = 0; j < count; ++j) fence_operand(acc[block][piece * count + j]);  // or two parts would be live at once
      }
      advance();
    }
  }

  // It gives the last stage, which is still being read. Rows past `height` are whatever follows them in memory.
  template <int Columns, int Blocks, int Count>
  FC_FUNCTION u32 multiply_steps(Sum (&acc)[Blocks][Count]) {
    u32 previous = 0;
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      await_stage();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          const u32 left = lines(group_row() + block * 64) + k * (LeftTransposed ? 2048 : 32);
          const u32 right = lines(height) + k * (RightTransposed ? 2048 : 32);
          wgmma<Left, Right, LeftTransposed, RightTransposed, Columns>(acc[block], left, right, k > 0 || step > first_step);
        }
      }
      wgmma_commit_group();
      wgmma_wait_group<1>();
      if (step > first_step) release(previous);
      previous = stage;
      advance();
    }
    return previous;
  }

  // An instruction's width is a constant, so a fitted tile has a loop for each.
  template <int Columns, int Blocks, int Count>
  FC_FUNCTION void multiply_up_to(Sum (&running)[Blocks][Count]) {
    if constexpr (Columns > 32) {
      if (width < Columns) return multiply_up_to<Columns - 16>(running);
    }
    finish_steps<Columns / 2>(running, multiply_steps<Columns>(running));
  }

  template <int Used, int Blocks, int Count>
  FC_FUNCTION void finish_steps(Sum (&running)[Blocks][Count], u32 previous) {
    wgmma_wait_group<0>();
    release(previous);
#pragma unroll
    for (int i = 0; i < Blocks * Used; ++i) fence_operand(running[i / Used][i % Used]);
  }

  // The main loop has an array of its own, which only wgmma and fences touch. If the epilogue took the bits of that one,
  // the compiler would keep it as integers, and copy it while a wgmma is still writing it.
  template <int Blocks, int Count>
  FC_FUNCTION static void hand_over(Sum (&running)[Blocks][Count], Sum (&acc)[Blocks][Count]) {
#pragma unroll
    for (int i = 0; i < Blocks * Count; ++i) {
      Sum sum = running[i / Count][i % Count];
      fence_operand(sum);
      acc[i / Count][i % Count] = sum;
    }
  }

  template <int Blocks, int Count>
  FC_FUNCTION void multiply_fitted(Sum (&acc)[Blocks][Count]) {
    Sum running[Blocks][Count];
    multiply_up_to<TileN>(running);
    hand_over(running, acc);
  }

  template <int Blocks, int Count>
  FC_FUNCTION void multiply(Sum (&acc)[Blocks][Count]) {
    // Taking turns also keeps a warpgroup from waiting for a phase that is two ahead, which a parity cannot tell.
    if constexpr (Pingpong) mbarrier_wait(turn_of(warpgroup()), turn ^ !warpgroup());
    Sum running[Blocks][Count];
    const u32 previous = multiply_steps<2 * Count>(running);
    if constexpr (Pingpong) {
      if (threadIdx.x % 32 == 0) mbarrier_arrive(turn_of(!warpgroup()));
      turn ^= 1;
      skip_a_tile();
    }
    finish_steps<Count>(running, previous);
    hand_over(running, acc);
  }

  // Adds the accumulators of a split K, in the order of its blocks. True in the warps of the first block that are `wanted`.
  template <int Blocks, int Count>
  FC_FUNCTION bool gather(Sum (&acc)[Blocks][Count], bool wanted) const {
    if (splits == 1) return wanted;
    const auto place = [&](int i) { return memory + (i * 32 * kConsumers + threadIdx.x) * 16; };
    leave();  // every stage has been read
    if (wanted && part()) {
#pragma unroll
      for (int i = 0; i < Blocks * Count; i += 4) {
        const Sum* const own = acc[i / Count] + i % Count;
        write_vector(place(i), word_of(own[0]), word_of(own[1]), word_of(own[2]), word_of(own[3]));
      }
    }
    leave();
    for (int other = 1; wanted && !part() && other < splits; ++other) {
      u32 theirs[Blocks * Count];
#pragma unroll
      for (int i = 0; i < Blocks * Count; i += 4) read_vector_remote(other, theirs + i, place(i));
#pragma unroll
      for (int i = 0; i < Blocks * Count; ++i) acc[i / Count][i % Count] = add(acc[i / Count][i % Count], decode<Sum>(theirs[i]));
    }
    return wanted && !part();
  }

  // Puts a warp's 16 x 64 results in shared memory. It has two slabs, so that one is filled while the other leaves.
  template <class Stored>
  FC_FUNCTION u32 fill_slab(const f32 (&values)[2][8][2]) {
    const int lane = threadIdx.x % 32;
    const u32 own = slab(2 * warp + slabs++ % 2);
    if (lane == 0) tma_store_wait<1>();
    sync_warp();
#pragma unroll
    for (int u = 0; u < 8; u += 2) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = to_narrow_pair<Stored>(values[i % 2][u + i / 2][0], values[i % 2][u + i / 2][1]);
      stmatrix(own + swizzled(lane % 16, (u + lane / 16) * 8), words);
    }
    return own;
  }

  template <class Stored, class... I>
  FC_FUNCTION void store(const TensorMap& map, const f32 (&values)[2][8][2], I... at) {
    const u32 own = fill_slab<Stored>(values);
    fence_proxy_async();
    sync_warp();
    if (threadIdx.x % 32 == 0) tma_store(own, map, at...);
  }

  // For aligned rows that end where TMA would not stop, as those of a group or a fitted tile do.
  template <class Stored>
  FC_FUNCTION void store_vectors(Stored* corner, i64 pitch, const f32 (&values)[2][8][2], int rows, int columns) {
    const u32 own = fill_slab<Stored>(values);
    const int top = threadIdx.x % 32 / 8, column = threadIdx.x % 8 * 8;
    sync_warp();
    u32 words[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) read_vector(words[i], own + swizzled(top + 4 * i, column));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (top + 4 * i < rows && column < columns) write<16>(corner + (top + 4 * i) * pitch + column, words[i]);
  }

  // For rows of any alignment: neighbouring lanes store neighbouring elements, of the first `rows` and `columns`.
  template <class Stored>
  FC_FUNCTION void store_rows(Stored* corner, i64 pitch, const f32 (&values)[2][8][2], int rows, int columns) {
    const u32 own = fill_slab<Stored>(values);
    const int lane = threadIdx.x % 32;
    sync_warp();
    corner += lane;
#pragma unroll 1  // unrolled, its addresses would crowd the accumulators out of the registers
    for (int top = 0; top < minimum(rows, 16); top += 4) {
      u32 bits[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) bits[i / 2][i % 2] = read_half(own + swizzled(top + i / 2, i % 2 * 32 + lane));
#pragma unroll
      for (int i = 0; i < 4; ++i, corner += pitch) {
        if (top + i < rows && lane < columns) write<2>(corner, bits[i]);
        if (top + i < rows && lane + 32 < columns) write<2>(corner + 32, bits[i] + 1);
      }
    }
  }

  FC_FUNCTION void finish_consumer() const {
    if (threadIdx.x % 32 == 0) tma_store_wait<0>();
    leave();
  }
};

}  // namespace fc
