// What emulated kernels ask of the machine that runs their threads.
#pragma once

struct Dim3 { unsigned x, y, z; };
struct Span { const char *begin, *end; };

// Each thread has one of these for each kind of asynchronous work. The work is done only once something waits for it.
enum Queue { kCopies, kTensorLoads, kTensorStores, kProducts, kQueues };
constexpr int kMostWorkBytes = 192, kPoison = 0x7f;

struct Machine {
  Dim3 thread, block, block_size, grid_size;
  const Span* spans;  // the memory that the launch may touch
  int span_count;
  void (*barrier)();
  unsigned (*shuffle)(unsigned word, int distance);
  void* (*shared)(int slot, int bytes);
  char* dynamic_shared;
  int dynamic_bytes;
  void (*cluster_arrive)();
  void (*cluster_wait)();
  void (*mbarrier_init_expect_tx)(void* mbarrier, int bytes);
  void (*st_async)(int rank, unsigned* slot, unsigned word, void* mbarrier);
  void (*mbarrier_expect_tx_again)(void* mbarrier, int bytes);
  void (*mbarrier_wait_cluster)(void* mbarrier, unsigned parity);
  void (*fail)(const char* what);
  void (*defer)(Queue, void (*run)(const void* work), const void* work, int bytes);
  void (*commit_group)(Queue);
  void (*wait_group)(Queue, int pending);  // does all but the last `pending` committed groups
  void (*hand_over)(Queue, const void* phase);  // the queue's work now waits for a phase of an mbarrier
  void (*land)(const void* phase);
};
