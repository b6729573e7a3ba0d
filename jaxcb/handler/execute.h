// Runs a frame: prepares its results, takes the locks, and follows its route.
#pragma once

#include <atomic>
#include <random>

#include "jaxcb/handler/audit.h"
#include "jaxcb/handler/failure.h"
#include "jaxcb/handler/frame.h"
#include "jaxcb/handler/interrupts.h"

namespace jaxcb {

/// Call without the GIL: a lock is always taken first, so the two cannot deadlock.
Outcome execute(const Frame& frame) noexcept;

class PythonCall;

/// What a thread is running.
struct ThreadState {
  ThreadState() {
    static std::atomic<uint64_t> seed{std::random_device()()};
    element.mark = next_mark(seed.fetch_add(1));
  }

  const Frame* frame = nullptr;
  Element element;
  PythonCall* python_call = nullptr;
  int64_t finished_frames = 0;
  Audit audit;
  Interrupts interrupts;
};

/// A pointer to it is cheaper to find than the state itself, which has a constructor to check for.
inline thread_local ThreadState* known_thread_state = nullptr;

ThreadState& make_thread_state() noexcept;

inline ThreadState& this_thread() noexcept {
  ThreadState* state = known_thread_state;
  return state ? *state : make_thread_state();
}

/// How many `debug()` blocks are open. Not per thread, since XLA picks the thread.
extern std::atomic<int> debug_depth;

inline bool is_debugging() { return debug_depth.load(std::memory_order_relaxed) > 0; }

}  // namespace jaxcb
