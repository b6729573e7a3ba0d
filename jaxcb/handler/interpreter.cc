#include "jaxcb/handler/interpreter.h"

#include <atomic>
#include <chrono>
#include <thread>

namespace jaxcb {
namespace {

std::atomic<bool> closed{false};
std::atomic<int64_t> visitors{0};

// A function that never returns must not keep the process from exiting.
constexpr std::chrono::seconds kExitPatience{30};

}  // namespace

Interpreter::Interpreter() noexcept {
  ++visitors;
  entered_ = !closed;
  if (!entered_) return;
  bool has_thread_state = PyGILState_GetThisThreadState() != nullptr;
  state_ = PyGILState_Ensure();
  // One unmatched Ensure keeps the thread's state, and so its threading.local, between calls.
  if (!has_thread_state) PyGILState_Ensure();
}

Interpreter::~Interpreter() {
  if (entered_) PyGILState_Release(state_);
  --visitors;
}

void Interpreter::close() noexcept {
  closed = true;
  auto deadline = std::chrono::steady_clock::now() + kExitPatience;
  PyThreadState* thread = PyEval_SaveThread();
  while (visitors > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  PyEval_RestoreThread(thread);
}

}  // namespace jaxcb
