// Tells a thread that values wait for it to release them; see jaxcb/_base/thread_owned.py.
#pragma once

#include <atomic>
#include <memory>

namespace jaxcb {

class ReleaseFlag {
 public:
  static std::shared_ptr<ReleaseFlag> of_this_thread() {
    thread_local auto own = std::make_shared<ReleaseFlag>();
    own_ = own.get();
    return own;
  }

  /// Clears this thread's flag, and returns whether it was set.
  static bool take() {
    ReleaseFlag* own = own_;
    return own && own->is_set_.load(std::memory_order_relaxed) && own->is_set_.exchange(false);
  }

  void set() { is_set_ = true; }

 private:
  static inline thread_local ReleaseFlag* own_ = nullptr;

  std::atomic<bool> is_set_{false};
};

}  // namespace jaxcb
