// Runs a grid on one CPU thread. A block's threads are fibers, which take turns between barriers.
// The caller holds the GIL, so there is one launch at a time.
#include "threads.h"

#include <ucontext.h>

#include <algorithm>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

/// With a power of two, the tops of all stacks would compete for the same lines of the cache.
constexpr size_t kStackBytes = (1 << 16) + 320;

enum State { kReturned, kReady, kAtWarpBarrier, kAtBlockBarrier };

struct Fiber {
  State state;
  Index index;
  bool has_started;
  void* place[5];
};

Fiber fibers[kMostThreads];
Fiber* running;
char stacks[kMostThreads][kStackBytes];
void* scheduler[5];
Kernel kernel;
void** parameters;

// Unlike swapcontext, it makes no system call.
[[gnu::noinline]] void jump_to(void** place) { __builtin_longjmp(place, 1); }

void pause_at(State state) {
  running->state = state;
  if (!__builtin_setjmp(running->place)) jump_to(scheduler);
}

void serve() {
  for (;;) {
    kernel(parameters);
    pause_at(kReturned);
  }
}

Index unravel(size_t index, Index sizes) {
  return {unsigned(index % sizes.x), unsigned(index / sizes.x % sizes.y),
          unsigned(index / sizes.x / sizes.y)};
}

void resume(Fiber* fiber) {
  running = fiber;
  threadIdx = fiber->index;
  if (__builtin_setjmp(scheduler)) return;
  if (running->has_started) jump_to(running->place);
  running->has_started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[running - fibers], 0, kStackBytes};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

bool release(Fiber* first, Fiber* last, State from) {
  bool any = std::any_of(first, last, [&](Fiber& fiber) { return fiber.state == from; });
  for (; first < last; ++first) first->state = first->state == from ? kReady : first->state;
  return any;
}

void run_warp(Fiber* first, Fiber* last) {
  do {
    for (Fiber* fiber = first; fiber < last; ++fiber) {
      if (fiber->state == kReady) resume(fiber);
    }
  } while (release(first, last, kAtWarpBarrier));
}

void run_block() {
  Fiber* last = fibers + blockDim.x * blockDim.y * blockDim.z;
  release(fibers, last, kReturned);
  do {
    for (Fiber* warp = fibers; warp < last; warp += warpSize) {
      run_warp(warp, std::min(warp + warpSize, last));
    }
  } while (release(fibers, last, kAtBlockBarrier));
}

}  // namespace

void wait_for_block() { pause_at(kAtBlockBarrier); }
void wait_for_warp() { pause_at(kAtWarpBarrier); }

void run_grid(Kernel launched, void** given, Index grid, Index block) {
  kernel = launched, parameters = given, gridDim = grid, blockDim = block;
  for (unsigned i = 0; i < block.x * block.y * block.z; ++i) fibers[i].index = unravel(i, block);
  for (size_t index = 0; index < size_t(grid.x) * grid.y * grid.z; ++index) {
    blockIdx = unravel(index, grid);
    run_block();
  }
}
