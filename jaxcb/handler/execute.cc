#include "jaxcb/handler/execute.h"

#include <random>
#include <utility>

#include "jaxcb/handler/checks.h"
#include "jaxcb/handler/contention.h"
#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/interrupts.h"
#include "jaxcb/handler/native_call.h"
#include "jaxcb/handler/python_call.h"
#include "jaxcb/handler/shared_work.h"

namespace jaxcb {

std::atomic<int> debug_depth{0};

namespace {

struct ThreadState {
  ThreadState() { element.mark = std::random_device()(); }

  const Frame* frame = nullptr;
  Element element;
  SignalCheck signals;
};

thread_local ThreadState thread_state;

/// Makes a frame current on this thread.
class Visit {
 public:
  Visit(ThreadState& thread, const Frame& frame) : thread_(thread) {
    thread.element.attach(frame);
    thread.frame = &frame;
  }
  ~Visit() { thread_.frame = nullptr; }

 private:
  ThreadState& thread_;
};

class Locks {
 public:
  explicit Locks(const Frame& frame) : frame_(frame) {
    for (const auto& lock : frame.plan.locks) mutex(*lock).lock();
  }
  ~Locks() {
    for (const auto& lock : frame_.plan.locks) mutex(*lock).unlock();
  }

 private:
  std::mutex& mutex(Lock& lock) const {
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
    frame.memory.prepare(data, bytes);
    if (result.role == Role::kZeroed) frame.memory.zero(data, bytes);
  }
}

bool skip_if_masked(const Element& element) {
  const Frame& frame = element.frame();
  std::vector<char> mask(element.bytes[*frame.plan.mask]);
  frame.memory.copy(mask.data(), element.data[*frame.plan.mask], mask.size());
  if (std::any_of(mask.begin(), mask.end(), [](char is_set) { return is_set; })) return false;
  for (size_t port = frame.plan.num_operands; port < element.data.size(); ++port) {
    frame.memory.zero(element.data[port], element.bytes[port]);
  }
  return true;
}

/// Under debug(), a function that has both routes takes the one through Python.
bool is_native(const Plan& plan) { return plan.native && !(plan.python && is_debugging()); }

/// Reports the exception being handled, on a thread that does not hold the GIL.
Outcome fail_without_gil(const Element& element) {
  Interpreter interpreter;
  return interpreter ? report_failure(element, nullptr) : Interpreter::kClosedMessage;
}

/// Calls the function on the elements that `next` yields, until it yields a negative one.
template <class Next>
Outcome run_elements(ThreadState& thread, const Frame& frame, Next next) {
  Visit visit(thread, frame);
  Element& element = thread.element;
  bool debug = is_debugging(), native = is_native(frame.plan);
  auto call_each = [&](Callee& callee) {
    for (int64_t position = next(); position >= 0; position = next()) {
      element.seek(position);
      if (frame.plan.mask && skip_if_masked(element)) continue;
      debug ? call_audited(callee, element) : call_checked(callee, element);
      if (native) thread.signals.check();
    }
  };

  if (native) {
    try {
      NativeCall callee(frame);
      call_each(callee);
      return std::nullopt;
    } catch (...) {
      return fail_without_gil(element);
    }
  }

  Interpreter interpreter;
  if (!interpreter) return Interpreter::kClosedMessage;
  PythonCall callee(frame);
  try {
    callee.enter(debug);
    call_each(callee);
    callee.leave();
    return std::nullopt;
  } catch (...) {
    return callee.fail(element);
  }
}

Outcome run_in_parallel(const Frame& frame, int64_t count) {
  return share_work(*frame.pool, count, [&](bool is_helper, const NextPosition& next) {
    // A helper leaves the rest to the others if it only gets in their way.
    Contention contention;
    bool may_leave = is_helper && !is_native(frame.plan);
    return run_elements(thread_state, frame,
                        [&] { return may_leave && contention.is_thrashing() ? -1 : next(); });
  });
}

Outcome check_signals(ThreadState& thread, const Frame& frame) {
  try {
    thread.signals.check();
    return std::nullopt;
  } catch (...) {
    Visit visit(thread, frame);
    return fail_without_gil(thread.element);
  }
}

/// A function has run a JAX computation on its own thread, and that has a callback.
Outcome execute_nested(const Frame& frame) {
  const Plan& outer = thread_state.frame->plan;
  if (!outer.python || !outer.python->calls_jax) {
    return "jaxcb: a callback ran a JAX computation that contains a callback. Declare the outer "
           "one with calls_jax=True, or call the inner one's __wrapped__ function.";
  }
  for (const auto& lock : frame.plan.locks) {
    if (std::binary_search(outer.locks.begin(), outer.locks.end(), lock)) {
      return "jaxcb: a callback called itself through JAX, and would wait for its own lock. "
             "Declare it with thread_safe=True.";
    }
  }
  ThreadState suspended = std::exchange(thread_state, ThreadState());
  Outcome outcome = execute(frame);
  thread_state = std::move(suspended);
  return outcome;
}

}  // namespace

const Frame* current_frame() noexcept { return thread_state.frame; }

const Element& current_element() noexcept { return thread_state.element; }

Outcome execute(const Frame& frame) noexcept {
  try {
    ThreadState& thread = thread_state;
    if (thread.frame) return execute_nested(frame);
    int64_t count = frame.num_elements();
    if (count == 0) return std::nullopt;
    prepare_results(frame);

    Locks locks(frame);
    if (frame.plan.shortcut && !is_debugging() && frame.plan.shortcut->run(frame)) {
      return check_signals(thread, frame);
    }
    if (frame.plan.parallel && frame.pool && count > 1) return run_in_parallel(frame, count);
    int64_t position = 0;
    return run_elements(thread, frame, [&] { return position < count ? position++ : -1; });
  } catch (const std::exception& error) {
    return std::string("jaxcb: ") + error.what();
  }
}

}  // namespace jaxcb
