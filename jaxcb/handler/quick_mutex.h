// A mutex that costs one atomic operation where nobody waits. std::mutex takes two, which is a
// tenth of the call of a small C function.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace jaxcb {

class QuickMutex {
 public:
  void lock() {
    if (!try_lock()) wait_for_turn();
  }

  void unlock() {
    is_held_.store(false, std::memory_order_release);
    if (waiters_.load(std::memory_order_relaxed) == 0) return;
    std::lock_guard guard(waiting_);
    released_.notify_one();
  }

 private:
  /// `unlock` has no fence, so it can overlook a waiter that arrives at that very moment.
  static constexpr std::chrono::milliseconds kRecheck{2};

  bool try_lock() { return !is_held_.exchange(true, std::memory_order_acquire); }

  void wait_for_turn() {
    std::unique_lock guard(waiting_);
    ++waiters_;
    while (!try_lock()) released_.wait_for(guard, kRecheck);
    --waiters_;
  }

  std::atomic<bool> is_held_{false};
  std::atomic<int> waiters_{0};
  std::mutex waiting_;
  std::condition_variable released_;
};

}  // namespace jaxcb
