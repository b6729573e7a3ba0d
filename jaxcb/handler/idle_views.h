// The views of a route that no call is using. Making them costs more than the rest of a call.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "jaxcb/handler/views.h"

namespace jaxcb {

#ifndef NB_FREE_THREADED

/// Guarded by the GIL.
class IdleViews {
 public:
  /// Null if there are none.
  std::unique_ptr<Views> take() {
    if (idle_.empty()) return nullptr;
    std::unique_ptr<Views> views = std::move(idle_.back());
    idle_.pop_back();
    return views;
  }

  void put(std::unique_ptr<Views> views) { idle_.push_back(std::move(views)); }

 private:
  std::vector<std::unique_ptr<Views>> idle_;
};

#else

/// A thread gets only the views that it has made. With no GIL, only the maker of an object can read
/// its reference count exactly, or free it at once, and the check for kept arrays needs both.
class IdleViews {
 public:
  std::unique_ptr<Views> take() {
    nb::ft_lock_guard guard(mutex_);
    for (auto entry = idle_.end(); entry != idle_.begin();) {
      if ((--entry)->maker != std::this_thread::get_id()) continue;
      std::unique_ptr<Views> views = std::move(entry->views);
      idle_.erase(entry);
      return views;
    }
    return nullptr;
  }

  void put(std::unique_ptr<Views> views) {
    std::unique_ptr<Views> oldest;  // Freed after the lock, since that can run Python code.
    nb::ft_lock_guard guard(mutex_);
    idle_.push_back({std::this_thread::get_id(), std::move(views)});
    if (idle_.size() <= kMostThreads) return;
    oldest = std::move(idle_.front().views);
    idle_.erase(idle_.begin());
  }

 private:
  /// The views of threads that have ended must not pile up.
  static constexpr size_t kMostThreads = 256;

  struct Entry {
    std::thread::id maker;
    std::unique_ptr<Views> views;
  };

  nb::ft_mutex mutex_;
  std::vector<Entry> idle_;  ///< The least recently used first.
};

#endif

}  // namespace jaxcb
