// Runs a grid on one host thread: one block at a time, with a fiber for each of its threads. A
// fiber runs until it reaches a barrier or a shuffle.
//
// ThreadSanitizer sees each fiber as a thread, ordered by barriers and by nothing else: as on a
// GPU, a shuffle orders no memory. This file is compiled without instrumentation, so that the
// scheduler's own state is not taken for the kernel's.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "cuda/platform.h"

extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
__attribute__((weak)) void AnnotateIgnoreWritesBegin(const char* file, int line);
__attribute__((weak)) void AnnotateIgnoreWritesEnd(const char* file, int line);
}

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kSwitchWithoutOrdering = 1;
constexpr std::size_t kStack = 256 << 10;

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* jump[5];  // unlike swapcontext, __builtin_longjmp makes no system call
  void* identity;
  bool started;
  State state;
  std::uint64_t offered, received;
  unsigned from_lane;
};

struct Allocation {
  const void* key;
  void* data;
};

Fiber scheduler, fibers[kMostThreads];
Allocation allocations[4];
unsigned current, block, barriers, allocated;
bool reversed;
void (*kernel)(void*);
void* kernel_context;
// Two for barriers, as one thread may reach the next before another has left the last.
std::uint64_t block_start, block_end, barrier_clocks[2];

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "shim: block %u: %s\n", block, message);
  std::_Exit(3);
}

void acquire(void* clock) {
  if (__tsan_acquire) __tsan_acquire(clock);
}
void release(void* clock) {
  if (__tsan_release) __tsan_release(clock);
}

void fiber_main();

__attribute__((noinline)) void enter(Fiber& to) {
  if (to.started) {
    if (to.identity) __tsan_switch_to_fiber(to.identity, kSwitchWithoutOrdering);
    __builtin_longjmp(to.jump, 1);
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStack;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) fail("no memory for a stack");
  makecontext(&context, fiber_main, 0);
  to.started = true;
  if (__tsan_create_fiber) {
    to.identity = __tsan_create_fiber(0);
    __tsan_switch_to_fiber(to.identity, kSwitchWithoutOrdering);
  }
  setcontext(&context);
}

__attribute__((noinline)) void switch_fiber(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.jump) == 0) enter(to);
}

void wait(State state) {
  fibers[current].state = state;
  switch_fiber(fibers[current], scheduler);
}

void fiber_main() {
  for (;;) {
    acquire(&block_start);
    kernel(kernel_context);
    release(&block_end);
    wait(State::kDone);
  }
}

unsigned in_order(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

// Runs one warp to its next barrier or its end, and returns which.
State run_warp(unsigned first) {
  Fiber* lanes = fibers + first;
  for (;;) {
    for (unsigned i = 0; i < kWarp; ++i) {
      current = first + in_order(i, kWarp);
      switch_fiber(scheduler, fibers[current]);
    }
    for (unsigned i = 0; i < kWarp; ++i) {
      if (lanes[i].state != lanes[0].state) fail("only some lanes reached a shuffle or a barrier");
    }
    if (lanes[0].state != State::kAtShuffle) return lanes[0].state;
    for (unsigned i = 0; i < kWarp; ++i) lanes[i].received = lanes[lanes[i].from_lane].offered;
  }
}

void run_block(unsigned threads) {
  const unsigned warps = threads / kWarp;
  release(&block_start);
  for (barriers = 0;; ++barriers) {
    unsigned done = 0;
    for (unsigned i = 0; i < warps; ++i)
      done += run_warp(in_order(i, warps) * kWarp) == State::kDone;
    if (done == warps) break;
    if (done > 0) fail("only some warps reached a barrier");
  }
  acquire(&block_end);
  while (allocated > 0) std::free(allocations[--allocated].data);
}

}  // namespace

dim3 thread_index() { return dim3(current); }
dim3 block_index() { return dim3(block); }
void set_reversed(bool value) { reversed = value; }

void record_launch(const void* kernel) {
  static const char* path = std::getenv("SHIM_LAUNCHES");
  static std::FILE* file = path ? std::fopen(path, "a") : nullptr;
  if (file) std::fprintf(file, "%p\n", kernel), std::fflush(file);
}

void barrier() {
  void* clock = &barrier_clocks[barriers % 2];
  release(clock);
  wait(State::kAtBarrier);
  acquire(clock);
}

std::uint64_t exchange(unsigned mask, std::uint64_t bits, unsigned from_lane) {
  if (mask != 0xffffffffu || from_lane >= kWarp) fail("a shuffle must take in one whole warp");
  fibers[current].offered = bits;
  fibers[current].from_lane = from_lane;
  wait(State::kAtShuffle);
  return fibers[current].received;
}

// Each block gets its own, of the exact size and full of NaN.
void* shared_memory(const void* key, std::size_t bytes) {
  for (unsigned i = 0; i < allocated; ++i) {
    if (allocations[i].key == key) return allocations[i].data;
  }
  if (allocated == sizeof allocations / sizeof *allocations) fail("too many shared objects");
  if (AnnotateIgnoreWritesBegin) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  void* data = std::memset(std::malloc(bytes), 0xff, bytes);
  if (AnnotateIgnoreWritesEnd) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  allocations[allocated++] = {key, data};
  return data;
}

bool run_grid(unsigned blocks, unsigned threads, void (*body)(void*), void* context) {
  if (blocks == 0 || blocks > 0x7fffffffu || threads == 0 || threads > kMostThreads) return false;
  if (threads % kWarp != 0) fail("a block must be whole warps");
  scheduler.started = true;
  if (__tsan_get_current_fiber) scheduler.identity = __tsan_get_current_fiber();
  kernel = body, kernel_context = context;
  for (unsigned i = 0; i < blocks; ++i) {
    block = in_order(i, blocks);
    run_block(threads);
  }
  return true;
}

}  // namespace shim
