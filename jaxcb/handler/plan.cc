#include "jaxcb/handler/plan.h"

#include <unordered_map>

namespace jaxcb {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<uint64_t, Plan*> plans;
  uint64_t serials = 0;
  std::atomic<uint64_t> removals{0};
};

// Never destroyed: XLA's threads can outlive static destructors.
Registry& registry = *new Registry;

struct LastFound {
  uint64_t key;
  uint64_t removals;
  Plan* plan;
};

thread_local LastFound last_found{};

}  // namespace

Plan::~Plan() {
  std::lock_guard guard(registry.mutex);
  auto entry = registry.plans.find(key);
  if (entry != registry.plans.end() && entry->second == this) registry.plans.erase(entry);
  ++registry.removals;
}

void Plan::publish(uint64_t preferred_key) {
  std::lock_guard guard(registry.mutex);
  serial = ++registry.serials;
  key = preferred_key;
  while (!registry.plans.emplace(key, this).second) ++key;
}

Plan* Plan::find(uint64_t key) noexcept {
  LastFound& last = last_found;
  uint64_t removals = registry.removals.load(std::memory_order_acquire);
  if (last.plan && last.key == key && last.removals == removals) return last.plan;

  std::lock_guard guard(registry.mutex);
  auto entry = registry.plans.find(key);
  last = {key, removals, entry == registry.plans.end() ? nullptr : entry->second};
  return last.plan;
}

}  // namespace jaxcb
