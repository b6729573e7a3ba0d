#include "jaxcb/handler/execute.h"

#include <utility>

#include "jaxcb/handler/route.h"

namespace jaxcb {

std::atomic<int> debug_depth{0};

namespace {

class Locks {
 public:
  explicit Locks(const Frame& frame) : frame_(frame) {
    for (const auto& lock : frame.plan.locks) mutex(*lock).lock();
  }
  ~Locks() {
    for (const auto& lock : frame_.plan.locks) mutex(*lock).unlock();
  }

 private:
  QuickMutex& mutex(Lock& lock) const {
    size_t device = frame_.on_device ? 1 + static_cast<size_t>(frame_.device_id) : 0;
    return lock.by_device[device % lock.by_device.size()];
  }

  const Frame& frame_;
};

void prepare_results(const Frame& frame) {
  for (size_t port = frame.plan.num_operands; port < frame.plan.ports.size(); ++port) {
    const PlannedPort& result = frame.plan.ports[port];
    void* data = frame.buffer(port).data;
    if (result.role == Role::kUpdated) {
      // XLA honours the alias, but the route through the host brings separate arrays.
      void* donor = frame.buffer(result.donor).data;
      if (donor != data) frame.memory.copy(data, donor, frame.bytes(port));
      continue;
    }
    size_t bytes = frame.bytes(port);
    if (bytes >= Memory::kLargeBuffer) frame.memory.prepare(data, bytes);
    if (result.role == Role::kZeroed) frame.memory.zero(data, bytes);
  }
}

Outcome report_interrupt(const Frame& frame) {
  try {
    Interrupts::stop();
  } catch (...) {
    return report_failure_of(frame);
  }
}

/// A function has run a JAX computation on its own thread, and that has a callback.
Outcome execute_nested(const Frame& frame) {
  const Plan& outer = this_thread().frame->plan;
  if (!outer.may_nest) {
    return "jaxcb: a callback ran a JAX computation that contains a callback. Declare the outer "
           "one with calls_jax=True, or call the inner one's __wrapped__ function.";
  }
  for (const auto& lock : frame.plan.locks) {
    if (std::binary_search(outer.locks.begin(), outer.locks.end(), lock)) {
      return "jaxcb: a callback called itself through JAX, and would wait for its own lock. "
             "Declare it with thread_safe=True.";
    }
  }
  ThreadState inner;
  ThreadState* suspended = std::exchange(known_thread_state, &inner);
  Outcome outcome = execute(frame);
  known_thread_state = suspended;
  return outcome;
}

}  // namespace

ThreadState& make_thread_state() noexcept {
  thread_local ThreadState state;
  return *(known_thread_state = &state);
}

Outcome execute(const Frame& frame) noexcept {
  try {
    ThreadState& thread = this_thread();
    if (thread.frame) return execute_nested(frame);
    if (frame.num_elements() == 0) return std::nullopt;
    thread.interrupts.follow(frame.run);
    bool stops = thread.interrupts.is_interrupted();
    if (frame.plan.has_peers && frame.run) {
      stops = !frame.plan.peers.may_start(*frame.run, frame.device_id, stops);
    }
    if (stops) return report_interrupt(frame);
    prepare_results(frame);
    Locks locks(frame);
    Outcome outcome = frame.plan.route->run(frame);
    ++thread.finished_frames;
    // With no number for the run, the next frame could not tell that it belongs to it.
    if (!outcome && !frame.run && thread.interrupts.is_interrupted())
      return report_interrupt(frame);
    return outcome;
  } catch (const std::exception& error) {
    return std::string("jaxcb: ") + error.what();
  }
}

}  // namespace jaxcb
