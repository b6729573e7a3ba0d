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
  ThreadState() { element.mark = std::random_device()(); }

  const Frame* frame = nullptr;
  Element element;
  PythonCall* python_call = nullptr;
  Audit audit;
  Interrupts interrupts;
};

ThreadState& this_thread() noexcept;

/// How many `debug()` blocks are open. Not per thread, since XLA picks the thread.
extern std::atomic<int> debug_depth;

inline bool is_debugging() { return debug_depth.load(std::memory_order_relaxed) > 0; }

}  // namespace jaxcb
