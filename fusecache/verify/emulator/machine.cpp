// Runs a grid on one CPU thread, with a fiber for each GPU thread.
//
// The blocks of a cluster are live together. Clusters, warps and lanes run in an order that keeps changing, and each
// warp runs as far as it can before the next starts. Code that lacks a barrier then reads stale or poisoned shared
// memory, and fails a test. So does code that lacks a wait, since asynchronous work is put off until then.
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include <unordered_map>
#include <vector>

#include "machine.h"

#if defined(__x86_64__) && defined(__ELF__)
// ucontext makes a system call for every switch, which is ten times slower.
using Context = void*;
extern "C" void switch_context(Context* from, Context* to);
asm(".text\n.hidden switch_context\n.globl switch_context\nswitch_context:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n");

static void start_context(Context* context, char* stack, size_t size, void (*function)()) {
  void** const top = reinterpret_cast<void**>(stack + size);
  top[-2] = reinterpret_cast<void*>(function);
  *context = top - 8;
}
#else
#define _XOPEN_SOURCE 700
#include <ucontext.h>
using Context = ucontext_t;
static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

static void start_context(Context* context, char* stack, size_t size, void (*function)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = size;
  makecontext(context, function, 0);
}
#endif

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kMaxCluster = 16, kMaxSlots = 4096;
constexpr size_t kStackBytes = 256 << 10, kStaticBytes = 48 << 10, kSharedBytes = 227 << 10;

// A meeting of threads, which ends when its generation changes. An mbarrier is one that also counts bytes down.
struct Meeting { int arrived; unsigned generation; };

struct Fiber {
  Context context;
  const Meeting* waits_at;
  unsigned generation;
  bool finished;
};

struct Warp {
  Meeting meeting;
  unsigned words[2][kWarp];  // two sets, so that a lane may start the next shuffle while another still reads
};

struct Block {
  int running;
  Meeting barrier;
  Fiber fibers[kMaxThreads];
  Warp warps[kMaxThreads / kWarp];
  alignas(16) char shared[kStaticBytes], dynamic_shared[kSharedBytes];
  alignas(64) char stacks[kMaxThreads][kStackBytes + 64];
};

struct Grid {
  Machine machine;
  void (*entry)(Machine*, const char*);
  const char* parameters;
  const char* error;
  Context scheduler;
  int threads, cluster, current;
  Meeting cluster_barrier;
  Block *block, *blocks[kMaxCluster];
  struct { int slot; size_t offset; } slots[kMaxSlots];
  int slot_count;
  size_t shared_used;
};

struct Work {
  void (*run)(const void*);
  int group;
  alignas(16) char data[kMostWorkBytes];
};

struct Pending {
  std::vector<Work> work;
  int groups;
};

// The caller runs one grid at a time.
Grid grid;
Pending pending[kMaxCluster][kMaxThreads][kQueues];
std::unordered_map<const void*, std::vector<Work>> in_flight;
uint64_t random_state = 1;

unsigned next_random() { return (random_state = random_state * 6364136223846793005u + 1442695040888963407u) >> 33; }

Fiber& fiber() { return grid.block->fibers[grid.current]; }

void yield() { switch_context(&fiber().context, &grid.scheduler); }

void fail(const char* what) {
  grid.error = what;
  yield();
}

void wait(const Meeting& meeting, unsigned generation) {
  fiber().waits_at = &meeting;
  fiber().generation = generation;
  yield();
}

void end_if_complete(Meeting& meeting, int expected) {
  if (meeting.arrived && meeting.arrived == expected) meeting = {0, meeting.generation + 1};
}

void arrive(Meeting& meeting, int expected) {
  ++meeting.arrived;
  end_if_complete(meeting, expected);
}

void meet(Meeting& meeting, int expected) {
  const unsigned generation = meeting.generation;
  arrive(meeting, expected);
  wait(meeting, generation);
}

void barrier() { meet(grid.block->barrier, grid.block->running); }

unsigned shuffle(unsigned word, int distance) {
  Warp& warp = grid.block->warps[grid.current / kWarp];
  const int lane = grid.current % kWarp;
  unsigned* const words = warp.words[warp.meeting.generation % 2];
  words[lane] = word;
  meet(warp.meeting, kWarp);
  return words[lane ^ distance];
}

void* shared(int slot, int bytes) {
  for (int i = 0; i < grid.slot_count; ++i)
    if (grid.slots[i].slot == slot) return grid.block->shared + grid.slots[i].offset;
  const size_t offset = grid.shared_used;
  grid.shared_used += (bytes + 15) / 16 * 16;
  if (grid.shared_used > kStaticBytes || grid.shared_used + grid.machine.dynamic_bytes > kSharedBytes)
    fail("too much shared memory");
  grid.slots[grid.slot_count++] = {slot, offset};
  for (int rank = 0; rank < grid.cluster; ++rank) memset(grid.blocks[rank]->shared + offset, kPoison, bytes);
  return grid.block->shared + offset;
}

// A kernel passes the cluster's barrier once.
void cluster_arrive() { arrive(grid.cluster_barrier, grid.cluster * grid.threads); }
void cluster_wait() { wait(grid.cluster_barrier, 0); }

void mbarrier_init_expect_tx(void* mbarrier, int bytes) { *static_cast<Meeting*>(mbarrier) = {bytes, 0}; }
void mbarrier_expect_tx_again(void* mbarrier, int bytes) { static_cast<Meeting*>(mbarrier)->arrived = bytes; }
void mbarrier_wait_cluster(void* mbarrier, unsigned parity) { wait(*static_cast<Meeting*>(mbarrier), parity); }

void st_async(int rank, unsigned* slot, unsigned word, void* mbarrier) {
  if (rank >= grid.cluster || !grid.blocks[rank]->running) fail("a message to a block that is not there");
  const auto distance = grid.blocks[rank]->shared - grid.block->shared;
  Meeting& theirs = *reinterpret_cast<Meeting*>(static_cast<char*>(mbarrier) + distance);
  if (theirs.generation > 1 || !theirs.arrived) fail("a message to a mbarrier that is not open");
  memcpy(reinterpret_cast<char*>(slot) + distance, &word, sizeof word);
  theirs.generation ^= !(theirs.arrived -= sizeof word);
}

Pending& own(Queue queue) { return pending[grid.machine.block.x % grid.cluster][grid.current][queue]; }

void defer(Queue queue, void (*run)(const void*), const void* data, int bytes) {
  own(queue).work.push_back({run, own(queue).groups});
  memcpy(own(queue).work.back().data, data, bytes);
}

void commit_group(Queue queue) { ++own(queue).groups; }

void wait_group(Queue queue, int left) {
  std::vector<Work>& work = own(queue).work;
  auto next = work.begin();
  for (; next != work.end() && next->group < own(queue).groups - left; ++next) next->run(next->data);
  work.erase(work.begin(), next);
}

void hand_over(Queue queue, const void* phase) {
  std::vector<Work>& work = own(queue).work;
  in_flight[phase].insert(in_flight[phase].end(), work.begin(), work.end());
  work.clear();
}

void land(const void* phase) {
  for (const Work& one : in_flight[phase]) one.run(one.data);
  in_flight[phase].clear();
}

void run_thread() {
  for (int queue = 0; queue < kQueues; ++queue) own(Queue(queue)).work.clear();
  grid.entry(&grid.machine, grid.parameters);
  fiber().finished = true;
  end_if_complete(grid.block->barrier, --grid.block->running);
  yield();
}

// Whether any lane ran.
bool run_warp(int warp, unsigned scramble) {
  bool any = false;
  for (bool moved = true; moved && !grid.error; any |= moved) {
    moved = false;
    for (int lane = 0; lane < kWarp && !grid.error; ++lane) {
      const unsigned thread = grid.current = warp * kWarp + (lane ^ scramble % kWarp);
      Fiber& next = fiber();
      if (next.finished || (next.waits_at && next.waits_at->generation == next.generation)) continue;
      next.waits_at = nullptr;
      grid.machine.thread = {thread % grid.machine.block_size.x, thread / grid.machine.block_size.x, 0};
      switch_context(&grid.scheduler, &next.context);
      moved = true;
    }
  }
  return any;
}

void start_block(Block& block) {
  block.running = grid.threads;
  block.barrier = {};
  memset(block.dynamic_shared, kPoison, grid.machine.dynamic_bytes);
  for (int warp = 0; warp < grid.threads / kWarp; ++warp) block.warps[warp].meeting = {};
  for (int thread = 0; thread < grid.threads; ++thread) {
    Fiber& one = block.fibers[thread];
    one.waits_at = nullptr;
    one.finished = false;
    start_context(&one.context, block.stacks[thread], sizeof block.stacks[thread], run_thread);
  }
}

void run_cluster(unsigned first_block) {
  const int warps = grid.cluster * grid.threads / kWarp;
  grid.slot_count = grid.shared_used = 0;
  grid.cluster_barrier = {};
  in_flight.clear();
  for (int rank = 0; rank < grid.cluster; ++rank) start_block(*grid.blocks[rank]);
  for (bool running = true; running && !grid.error;) {
    const unsigned order = next_random();
    bool moved = running = false;
    for (int i = 0; i < warps; ++i) {
      const int warp = (order / 64 + (order & 32 ? i : warps - i)) % warps, rank = warp / (warps / grid.cluster);
      grid.block = grid.blocks[rank];
      grid.machine.block.x = first_block + rank;
      grid.machine.dynamic_shared = grid.block->dynamic_shared;
      moved |= run_warp(warp % (warps / grid.cluster), order);
    }
    for (int rank = 0; rank < grid.cluster; ++rank) running |= grid.blocks[rank]->running > 0;
    if (!moved && !grid.error) grid.error = "a deadlock: some threads never reach a barrier or a shuffle";
  }
}

}  // namespace

// Returns what went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* launch(
    void (*entry)(Machine*, const char*), unsigned blocks, unsigned width, unsigned height, const char* parameters,
    const Span* spans, int span_count, int cluster, int dynamic_bytes) {
  const unsigned threads = width * height;
  if (!threads || threads > kMaxThreads || threads % kWarp) return "a block that is not 1 to 32 whole warps";
  if (cluster < 1 || cluster > kMaxCluster || blocks % cluster) return "a grid that is not made of whole clusters";
  if (dynamic_bytes > kSharedBytes) return "too much shared memory";
  for (int rank = 0; rank < cluster; ++rank) {
    if (grid.blocks[rank]) continue;
    void* const memory = mmap(nullptr, sizeof(Block), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return "no memory for the threads' stacks";
    grid.blocks[rank] = static_cast<Block*>(memory);
  }
  grid.machine = {{}, {}, {width, height, 1}, {unsigned(blocks), 1, 1},
                  spans, span_count, barrier, shuffle, shared, nullptr, dynamic_bytes,
                  cluster_arrive, cluster_wait, mbarrier_init_expect_tx, st_async, mbarrier_expect_tx_again,
                  mbarrier_wait_cluster, fail, defer, commit_group, wait_group, hand_over, land};
  grid.entry = entry;
  grid.parameters = parameters;
  grid.error = nullptr;
  grid.threads = threads;
  grid.cluster = cluster;
  const uint64_t clusters = blocks / cluster, first = next_random() % clusters;
  const bool backwards = next_random() % 2;
  for (uint64_t i = 0; i < clusters && !grid.error; ++i) run_cluster((first + (backwards ? clusters - i : i)) % clusters * cluster);
  return grid.error;
}
