#include "jaxcb/handler/interrupts.h"

#include <nanobind/nanobind.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>

#include "jaxcb/handler/interpreter.h"

namespace jaxcb {
namespace {

constexpr int64_t kNanosecondsBetweenChecks = 100'000'000;

constexpr pid_t kNobody = 0, kHeld = -1;

std::atomic<int64_t> interrupts{0};
// The process that is to hold the next interrupt, which a forked worker is not.
std::atomic<pid_t> holder{kNobody};
nanobind::ft_mutex watchers_mutex;  // Also guards `replaced`, and the swap of SIGINT's handler.
int watchers = 0;
struct sigaction replaced;

void count_and_pass_on(int signal) {
  pid_t process = getpid();
  if (!holder.compare_exchange_strong(process, kHeld)) replaced.sa_handler(signal);
  ++interrupts;
}

bool is_plain_function(const struct sigaction& action) {
  return !(action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN;
}

}  // namespace

void add_interrupt_watchers(int change) noexcept {
  nanobind::ft_lock_guard guard(watchers_mutex);
  watchers += change;
  struct sigaction current;
  sigaction(SIGINT, nullptr, &current);
  if (current.sa_handler == count_and_pass_on) {
    if (watchers == 0) sigaction(SIGINT, &replaced, nullptr);
  } else if (watchers == 1 && change > 0 && is_plain_function(current)) {
    replaced = current;
    current.sa_handler = count_and_pass_on;
    sigaction(SIGINT, &current, nullptr);
  }
}

int64_t interrupt_count() noexcept { return interrupts; }

void hold_interrupt() noexcept {
  if (holder.exchange(getpid()) == kHeld) holder = kHeld;
}

void release_interrupt() noexcept {
  if (holder.exchange(kNobody) == kHeld) PyErr_SetInterrupt();
}

void SignalCheck::ask_python() {
  namespace nb = nanobind;
  bool is_first = due_ == 0;
  due_ = now() + kNanosecondsBetweenChecks;
  // Taking the GIL can mean a wait, which a short program is spared.
  if (is_first) return;
  Interpreter interpreter;
  if (!interpreter) return;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  nb::object main = nb::module_::import_("threading").attr("main_thread")();
  is_main_thread_ = nb::cast<unsigned long>(main.attr("ident")) == PyThread_get_thread_ident();
}

}  // namespace jaxcb
