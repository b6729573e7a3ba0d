// A way from the handler to a function, and the loop over a batch that routes share.
#pragma once

#include "jaxcb/handler/execute.h"
#include "jaxcb/handler/shared_work.h"

namespace jaxcb {

class Route {
 public:
  virtual ~Route() = default;
  /// Computes every element of a frame. The plan's locks are held, and the GIL is not.
  virtual Outcome run(const Frame& frame) = 0;
};

inline bool is_shared(const Frame& frame) {
  return frame.plan.parallel && frame.pool && frame.num_elements() > 1;
}

/// Runs `work(is_helper, next)` on this thread, and on XLA's pool too if the plan is parallel.
template <class Work>
Outcome on_threads(const Frame& frame, Work work) {
  int64_t count = frame.num_elements(), position = 0;
  if (is_shared(frame)) {
    return share_work(*frame.pool, count, [&](bool is_helper, const NextPosition& next) {
      if (is_helper) this_thread().interrupts.follow(frame.run);
      return work(is_helper, next);
    });
  }
  return work(false, [&] { return position < count ? position++ : -1; });
}

/// Makes a frame current on this thread, and calls the function on elements of it.
class Elements {
 public:
  explicit Elements(const Frame& frame) {
    bool has_new_ports = thread.element.attach(frame);
    thread.audit.begin(thread.element, debug, has_new_ports);
    thread.frame = &frame;
  }
  ~Elements() {
    thread.audit.end();
    thread.frame = nullptr;
    thread.python_call = nullptr;
  }

  /// Returns false for a negative position, which means that none is left.
  template <class Call>
  bool call(Call& caller, int64_t position) {
    if (position < 0) return false;
    thread.element.seek(position);
    // `execute` has asked for the first. Shards that have waited for a lock since then must all
    // make their call, or some would wait in the next collective for ever.
    if (position > 0 && thread.interrupts.is_interrupted()) Interrupts::stop();
    thread.audit.call(caller, thread.element);
    return true;
  }

  ThreadState& thread = this_thread();
  const bool debug = is_debugging();
};

/// Reports the exception being handled, for a frame that has not reached any element.
inline Outcome report_failure_of(const Frame& frame) {
  Elements elements(frame);
  elements.thread.element.seek(0);
  return report_failure_without_gil(elements.thread.element);
}

}  // namespace jaxcb
