// Lets any thread ask another to run some Python when it next enters the handler.
#pragma once

#include <atomic>
#include <memory>

namespace jaxcb {

class Doorbell {
 public:
  static std::shared_ptr<Doorbell> of_this_thread() {
    if (!own_) own_ = std::make_shared<Doorbell>();
    return own_;
  }

  /// Whether this thread's bell has been rung since it last asked.
  static bool answer() {
    Doorbell* own = own_.get();
    return own && own->is_rung_.load(std::memory_order_relaxed) && own->is_rung_.exchange(false);
  }

  void ring() { is_rung_ = true; }

 private:
  static inline thread_local std::shared_ptr<Doorbell> own_;

  std::atomic<bool> is_rung_{false};
};

}  // namespace jaxcb
