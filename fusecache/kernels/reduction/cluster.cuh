// The top of the reduction ladder. Each warp sends its result to every block of the cluster, so no block waits at a
// barrier, and none can end while a message to it is on its way.
#pragma once

namespace fc {

template <class Accumulator, int MostWarps>
struct Exchange {
  static constexpr int kWords = (sizeof(Accumulator) + 3) / 4;
  u64 mbarrier;
  u32 words[MostWarps][kWords];

  FC_FUNCTION static int bytes(int blocks) { return blocks * (blockDim.x / 32) * kWords * 4; }
};

// A cluster barrier must come between this and the first broadcast.
template <int Slot, class Accumulator, int MostWarps, int Copies = 1>
FC_FUNCTION Exchange<Accumulator, MostWarps>* open_exchange(int blocks) {
  using Own = Exchange<Accumulator, MostWarps>;
  auto* const exchange = static_cast<Own*>(shared<Slot, Copies * sizeof(Own)>());
  for (int copy = 0; copy < Copies; ++copy)
    if (blocks > 1 && threadIdx.x == 0) mbarrier_init_expect_tx(&exchange[copy].mbarrier, Own::bytes(blocks));
  return exchange;
}

template <class Accumulator, int MostWarps>
FC_FUNCTION void broadcast(const Accumulator& accumulator, Exchange<Accumulator, MostWarps>* exchange, int blocks) {
  constexpr int count = Exchange<Accumulator, MostWarps>::kWords;
  const int lane = threadIdx.x % 32, warp = (blockIdx.x & (blocks - 1)) * (blockDim.x / 32) + threadIdx.x / 32;
  u32 words[count] = {};
  memcpy(words, &accumulator, sizeof(Accumulator));
  if (lane < blocks) {
#pragma unroll
    for (int i = 0; i < count; ++i) st_async(lane, &exchange->words[warp][i], words[i], &exchange->mbarrier);
  }
}

template <class Accumulator, int MostWarps>
FC_FUNCTION void reduce_received(Accumulator& accumulator, Exchange<Accumulator, MostWarps>* exchange, int blocks, u32 parity = 0) {
  mbarrier_wait_cluster(&exchange->mbarrier, parity);
  accumulator = Accumulator();
#pragma unroll 1
  for (int warp = threadIdx.x % 32; warp < blocks * (blockDim.x / 32); warp += 32) {
    u32 words[Exchange<Accumulator, MostWarps>::kWords];
#pragma unroll
    for (int i = 0; i < sizeof words / 4; ++i) words[i] = exchange->words[warp][i];
    Accumulator other;
    memcpy(&other, words, sizeof(Accumulator));
    accumulator.merge(other);
  }
  reduce_in_warp(accumulator, 32);
}

// For a cluster that takes row after row, with two exchanges in turn. A message for the row after next is sent only once
// every warp has sent its own for the next, and so has read this one.
template <class Accumulator, int MostWarps>
FC_FUNCTION void reduce_and_reopen(Accumulator& accumulator, Exchange<Accumulator, MostWarps>* exchange, int blocks, u32 taken) {
  reduce_received(accumulator, exchange, blocks, taken / 2 % 2);
  if (threadIdx.x == 0) mbarrier_expect_tx_again(&exchange->mbarrier, exchange->bytes(blocks));
}

}  // namespace fc
