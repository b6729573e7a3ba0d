// Lets any thread ask another to run some Python when it next enters the handler.
#pragma once

#include <atomic>
#include <memory>

namespace jaxcb {

class Doorbell {
 public:
  static std::shared_ptr<Doorbell> of_this_thread() {
    thread_local auto own = std::make_shared<Doorbell>();
    own_ = own.get();
    return own;
  }

  /// Whether this thread's bell has been rung since it last asked.
  static bool answer() {
    Doorbell* own = own_;
    return own && own->is_rung_.load(std::memory_order_relaxed) && own->is_rung_.exchange(false);
  }

  void ring() { is_rung_ = true; }

 private:
  static inline thread_local Doorbell* own_ = nullptr;

  std::atomic<bool> is_rung_{false};
};

}  // namespace jaxcb
