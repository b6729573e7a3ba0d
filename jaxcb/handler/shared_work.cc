#include "jaxcb/handler/shared_work.h"

#include <condition_variable>

#include "jaxcb/handler/execute.h"

namespace jaxcb {
namespace {

class SharedWork {
 public:
  SharedWork(const Work& work, int64_t count) : work_(work), count_(count) {}

  void join(bool is_helper) noexcept {
    {
      // A helper that starts late must not touch the work, which is gone.
      std::lock_guard guard(mutex_);
      if (next_ >= count_ || this_thread().frame) return;
      ++working_;
    }
    Outcome outcome;
    try {
      outcome = work_(is_helper, [this]() -> int64_t {
        int64_t position = next_++;
        return position < count_ ? position : -1;
      });
    } catch (const std::exception& error) {
      outcome = error.what();
    }
    std::lock_guard guard(mutex_);
    if (outcome) next_ = count_;
    if (!outcome_) outcome_ = std::move(outcome);
    if (--working_ == 0) finished_.notify_all();
  }

  Outcome wait() {
    std::unique_lock guard(mutex_);
    finished_.wait(guard, [this] { return working_ == 0; });
    return outcome_;
  }

 private:
  const Work& work_;
  const int64_t count_;
  std::atomic<int64_t> next_{0};
  std::mutex mutex_;
  std::condition_variable finished_;
  int working_ = 0;
  Outcome outcome_;
};

}  // namespace

Outcome share_work(const Pool& pool, int64_t count, const Work& work) {
  auto shared = std::make_shared<SharedWork>(work, count);
  for (int64_t helpers = std::min(pool.size(), count) - 1; helpers > 0; --helpers) {
    pool.schedule([shared] { shared->join(true); });
  }
  shared->join(false);
  return shared->wait();
}

}  // namespace jaxcb
