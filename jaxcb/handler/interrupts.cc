#include "jaxcb/handler/interrupts.h"

#include <signal.h>
#include <unistd.h>

#include "jaxcb/handler/failure.h"
#include "jaxcb/handler/interpreter.h"

namespace jaxcb {
namespace {

constexpr int64_t kNanosecondsBetweenChecks = 100'000'000;
constexpr int64_t kNanosecondsBetweenHooks = 1'000'000;

constexpr pid_t kNobody = 0, kHeld = -1;

// The process that is to hold the next interrupt, which a forked worker is not.
std::atomic<pid_t> holder{kNobody};
std::atomic<void (*)(int)> pythons_handler{nullptr};

void count_and_pass_on(int signal) {
  ++Interrupts::count;
  pid_t process = getpid();
  if (!holder.compare_exchange_strong(process, kHeld)) pythons_handler.load()(signal);
}

/// Each `signal.signal` takes the hook out, and a notebook calls that for every cell. Only the
/// first function that is found is ever wrapped, since a later one may pass the signal on to the
/// hook.
void hook_sigint() {
  struct sigaction current;
  sigaction(SIGINT, nullptr, &current);
  void (*found)(int) = current.sa_handler;
  if ((current.sa_flags & SA_SIGINFO) || found == SIG_DFL || found == SIG_IGN) return;
  void (*first)(int) = nullptr;
  if (!pythons_handler.compare_exchange_strong(first, found) && first != found) return;
  current.sa_handler = count_and_pass_on;
  sigaction(SIGINT, &current, nullptr);
}

/// The count at the first call of a recent run, which may have been on another thread. An entry
/// has the run in its high half, and one more than the count in its low half.
int64_t count_before(int64_t run) {
  static std::array<std::atomic<uint64_t>, 64> recent;
  auto name = static_cast<uint32_t>(run);
  std::atomic<uint64_t>& entry = recent[name % recent.size()];
  uint64_t known = entry.load(std::memory_order_relaxed);
  if (known && known >> 32 == name) return static_cast<uint32_t>(known) - 1;
  int64_t count = Interrupts::count;
  entry.store(uint64_t{name} << 32 | static_cast<uint32_t>(count + 1), std::memory_order_relaxed);
  return count;
}

}  // namespace

void hold_interrupt() noexcept {
  hook_sigint();
  if (holder.exchange(getpid()) == kHeld) holder = kHeld;
}

void release_interrupt() noexcept {
  if (holder.exchange(kNobody) == kHeld) PyErr_SetInterrupt();
}

bool Peers::may_start(int64_t run, int32_t device, bool is_interrupted) {
  std::lock_guard lock(mutex_);
  Progress& own = devices_[device];
  if (own.run != run) own = {run};
  bool is_behind = false;
  for (const auto& [id, peer] : devices_) {
    is_behind |= peer.run == run && peer.started > own.started;
    is_interrupted |= peer.run == run && peer.has_stopped;
  }
  own.has_stopped = is_interrupted && !is_behind;
  own.started += !own.has_stopped;
  return !own.has_stopped;
}

void Interrupts::join(const std::optional<int64_t>& run) {
  if (int64_t time = now(); time - hooked_at_ > kNanosecondsBetweenHooks) {
    hooked_at_ = time;
    hook_sigint();
  }
  run_ = run;
  before_ = run ? count_before(*run) : count.load();
}

bool Interrupts::stops_run() {
  Interpreter interpreter;
  if (!interpreter) return false;
  nb::object signal = nb::module_::import_("_signal");
  if (signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return true;
  before_ = count;
  return false;
}

void Interrupts::stop() {
  if (Interpreter interpreter; interpreter && PyErr_CheckSignals() != 0) throw nb::python_error();
  throw Misuse{"interrupted"};
}

void Interrupts::ask_python() {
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
