// Entering Python from XLA's threads, up to the moment that the interpreter shuts down.
#pragma once

#include <Python.h>

namespace jaxcb {

/// Holds the GIL, unless the interpreter is shutting down. In free-threaded Python, "holding the
/// GIL" means here that the thread is attached to the interpreter, which keeps no other thread out.
class Interpreter {
 public:
  Interpreter() noexcept;
  ~Interpreter();
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;

  explicit operator bool() const { return entered_; }

  /// This thread's state, which then outlasts any code that takes the GIL and leaves an exception
  /// in it. Null if the interpreter is shutting down.
  static PyThreadState* lasting_thread_state() noexcept;

  /// For the calling thread's own state, this needs no GIL.
  static bool has_exception(const PyThreadState& thread) noexcept {
#if PY_VERSION_HEX >= 0x030C0000
    return thread.current_exception != nullptr;
#else
    return thread.curexc_type != nullptr;
#endif
  }

  /// For an exception that another attempt will raise again. An interrupt would not be, so it stays
  /// pending.
  static void drop_exception() noexcept;

  /// Waits for running calls and refuses new ones. Python would kill their threads mid-call.
  static void close() noexcept;

  /// A forked child has none of its parent's threads, so it must not wait for their calls.
  static void forget_calls_at_fork() noexcept;

  static constexpr const char* kClosedMessage = "jaxcb: the Python interpreter is shutting down";

 private:
  bool entered_;
  bool took_gil_ = false;
};

/// Lets go of the GIL for as long as it lives, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil() noexcept;
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* released_ = nullptr;
};

}  // namespace jaxcb
