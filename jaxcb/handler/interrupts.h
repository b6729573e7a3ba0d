// Ctrl-C, for code that Python would not tell of it.
//
// Python runs signal handlers on its main thread only, and XLA may call from any other. So SIGINT
// is also counted here, on its way to Python, and a run ends if the count has changed since its
// first call.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

namespace jaxcb {

/// Until the release, the first SIGINT is kept from Python. A second one gets through, so that a
/// program that is stuck can still be stopped.
void hold_interrupt() noexcept;
void release_interrupt() noexcept;

/// Has the devices of a run stop at the same call. Otherwise one could wait for another in a
/// collective until XLA ends the process.
class Peers {
 public:
  /// Whether the device is to make its next call: another has, or none has met Ctrl-C.
  bool may_start(int64_t run, int32_t device, bool is_interrupted);

 private:
  struct Progress {
    int64_t run = 0, started = 0;
    bool has_stopped = false;
  };

  std::mutex mutex_;
  std::map<int32_t, Progress> devices_;
};

/// One per thread.
class Interrupts {
 public:
  /// Call it for each frame, with XLA's number for the run if there is one.
  void follow(const std::optional<int64_t>& run) {
    if (!run || !run_ || *run != *run_) join(run);
  }

  /// Whether Ctrl-C has come during the run. A program with a handler of its own may want its runs
  /// to finish, so then it has not. This may take the GIL.
  bool is_interrupted() { return count.load(std::memory_order_relaxed) != before_ && stops_run(); }

  /// Throws KeyboardInterrupt on the main thread, and a `Misuse` on any other.
  [[noreturn]] static void stop();

  /// Lets Python run its signal handlers now and then, during work that needs no GIL. Throws what
  /// a handler raises.
  void run_handlers() {
    if (is_main_thread_ && now() >= due_) ask_python();
  }

  static inline std::atomic<int64_t> count{0};

 private:
  static int64_t now() {
    timespec time;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  }

  void join(const std::optional<int64_t>& run);
  bool stops_run();
  void ask_python();

  std::optional<int64_t> run_;
  int64_t before_ = 0;  ///< The count at the run's first call.
  int64_t hooked_at_ = 0;
  bool is_main_thread_ = true;  ///< Until it is known not to be.
  int64_t due_ = 0;
};

}  // namespace jaxcb
