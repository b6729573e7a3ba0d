#include "jaxcb/device/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <unordered_map>

#include "jaxcb/handler/interpreter.h"

namespace jaxcb {
namespace {

using DevicePointer = unsigned long long;

template <class... Args>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    function_ = reinterpret_cast<int (*)(Args...)>(driver ? dlsym(driver, name) : nullptr);
    if (!function_) throw std::runtime_error("the CUDA driver, or its " + name_ + ", is missing");
  }

  int status(Args... args) const { return function_(args...); }

  void operator()(Args... args) const {
    if (int code = status(args...)) {
      throw std::runtime_error(name_ + " failed with CUDA error " + std::to_string(code));
    }
  }

 private:
  std::string name_;
  int (*function_)(Args...);
};

constexpr unsigned kEventWithoutTiming = 2;
/// Work on it comes after that on every blocking stream, the per-thread default ones included.
void* const kLegacyStream = reinterpret_cast<void*>(1);

/// The legacy stream is that of the current context.
class CurrentContext {
 public:
  explicit CurrentContext(void* context) {
    static const DriverFunction<void*> push("cuCtxPushCurrent_v2");
    push(context);
  }
  ~CurrentContext() {
    static const DriverFunction<void**> pop("cuCtxPopCurrent_v2");
    void* popped = nullptr;
    pop.status(&popped);
  }
};

DevicePointer address(const void* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace

void DeviceMemory::zero(void* data, size_t bytes) const {
  static const DriverFunction<DevicePointer, unsigned char, size_t, void*> set("cuMemsetD8Async");
  if (bytes) set(address(data), 0, bytes, stream_);
}

void DeviceMemory::put(void* data, size_t bytes, uint32_t value) const {
  static const DriverFunction<DevicePointer, uint8_t, size_t, void*> set8("cuMemsetD8Async");
  static const DriverFunction<DevicePointer, uint16_t, size_t, void*> set16("cuMemsetD16Async");
  static const DriverFunction<DevicePointer, uint32_t, size_t, void*> set32("cuMemsetD32Async");
  if (bytes == 1) set8(address(data), static_cast<uint8_t>(value), 1, stream_);
  if (bytes == 2) set16(address(data), static_cast<uint16_t>(value), 1, stream_);
  if (bytes == 4) set32(address(data), value, 1, stream_);
}

void DeviceMemory::follow_default_stream() const {
  static const DriverFunction<void*, void**> get_context("cuStreamGetCtx");
  static const DriverFunction<void**, unsigned> create("cuEventCreate");
  static const DriverFunction<void*, void*> record("cuEventRecord");
  static const DriverFunction<void*, void*, unsigned> wait("cuStreamWaitEvent");
  // A wait keeps the record that it saw, so one event serves all calls of a thread in a context.
  thread_local std::unordered_map<void*, void*> events;

  void* context = nullptr;
  get_context(stream_, &context);
  CurrentContext current(context);
  void*& event = events[context];
  if (!event) create(&event, kEventWithoutTiming);
  record(event, kLegacyStream);
  wait(stream_, event, 0);
}

void DeviceMemory::copy(void* to, const void* from, size_t bytes) const {
  if (!bytes) return;
  upload(to, from, bytes);
  synchronize();
}

void DeviceMemory::upload(void* to, const void* from, size_t bytes) const {
  static const DriverFunction<DevicePointer, DevicePointer, size_t, void*> move("cuMemcpyAsync");
  WithoutGil released;  // A copy of pageable memory may wait for the stream.
  if (bytes) move(address(to), address(from), bytes, stream_);
}

// In the order of the stream. cuMemFree would wait for the whole device, and so for a collective.
void* DeviceMemory::allocate(size_t bytes) const {
  static const DriverFunction<DevicePointer*, size_t, void*> take("cuMemAllocAsync");
  DevicePointer block = 0;
  take(&block, bytes, stream_);
  return reinterpret_cast<void*>(block);
}

void DeviceMemory::release(void* block) const noexcept {
  static const DriverFunction<DevicePointer, void*> give_back("cuMemFreeAsync");
  give_back.status(address(block), stream_);
}

void DeviceMemory::synchronize() const {
  static const DriverFunction<void*> wait("cuStreamSynchronize");
  // The stream may be in a collective, whose other member needs the GIL to get there.
  WithoutGil released;
  wait(stream_);
}

}  // namespace jaxcb
