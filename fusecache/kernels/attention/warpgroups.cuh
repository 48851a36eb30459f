// What passes between the producer and the consumers of attention on Hopper, forward and backward.
#pragma once

#include "attention_tiles.cuh"

namespace fc {

// Slots of shared memory that fill and empty in order. Each has two mbarriers, and a word that tells what is in it.
template <int Slots>
struct Ring {
  static constexpr int kSlotBytes = 56, kBytes = Slots * kSlotBytes;
  const u32 start;
  u32 slot = 0, phase = 0;

  FC_FUNCTION u32 full(u32 number) const { return start + number * kSlotBytes; }
  FC_FUNCTION u32 empty(u32 number) const { return full(number) + 24; }
  FC_FUNCTION u32 note() const { return full(slot) + 48; }

  FC_FUNCTION void open(int producers, int consumers = 8) const {
    for (int i = 0; i < Slots; ++i) mbarrier_init(full(i), producers), mbarrier_init(empty(i), consumers);
  }

  FC_FUNCTION void advance() {
    if (++slot == Slots) slot = 0, phase ^= 1;
  }

  FC_FUNCTION void await_empty() const { mbarrier_wait(empty(slot), phase ^ 1); }

  // `cp.async` writes as ordinary stores do, and its thread has gone on before it could put a fence after them.
  template <bool Copied>
  FC_FUNCTION void await_full() const {
    mbarrier_wait(full(slot), phase);
    if constexpr (Copied) fence_proxy_async();
  }

  FC_FUNCTION void release() {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty(slot));
    advance();
  }
};

// The two consumer warpgroups take turns on the tensor cores, and the first begins.
struct Turns {
  static constexpr int kBytes = 48;
  const u32 start;
  u32 phase = 0;

  FC_FUNCTION u32 of(int warpgroup) const { return start + warpgroup * 24; }
  FC_FUNCTION void open() const { mbarrier_init(of(0), 4), mbarrier_init(of(1), 4); }
  FC_FUNCTION void await(int warpgroup) const { mbarrier_wait(of(warpgroup), phase ^ !warpgroup); }

  FC_FUNCTION void pass(int warpgroup) {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(of(!warpgroup));
    phase ^= 1;
  }
};

// Blocks are persistent. They take each wave in the order opposite to the last, which evens out a steady rise in cost.
FC_FUNCTION i32 number_in(i32 wave, i32 block, i32 blocks) { return wave * blocks + (wave % 2 ? blocks - 1 - block : block); }

template <class Word, int Count>
FC_FUNCTION void fence_operands(Word (&words)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(words[i]);
}

}  // namespace fc
