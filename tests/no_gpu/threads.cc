// Runs a grid on one CPU thread. A block's threads are fibers, which take turns between barriers.
// The caller holds the GIL, so there is one launch at a time.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t kStackBytes = 1 << 17;

enum State { kReturned, kReady, kAtWarpBarrier, kAtBlockBarrier };

struct Fiber {
  State state;
  Index index;
  bool has_started;
  jmp_buf place;
};

Fiber fibers[kMostThreads];
Fiber* running;
jmp_buf scheduler;
Kernel kernel;
void** parameters;

// Unlike swapcontext, these jumps make no system call.
void pause_at(State state) {
  running->state = state;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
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
  if (_setjmp(scheduler)) return;
  if (running->has_started) _longjmp(running->place, 1);
  running->has_started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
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
