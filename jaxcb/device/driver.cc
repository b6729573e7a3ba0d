#include "jaxcb/device/driver.h"

#include <dlfcn.h>

#include <stdexcept>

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

  void operator()(Args... args) const {
    if (int status = function_(args...)) {
      throw std::runtime_error(name_ + " failed with CUDA error " + std::to_string(status));
    }
  }

 private:
  std::string name_;
  int (*function_)(Args...);
};

DevicePointer address(const void* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace

void DeviceMemory::zero(void* data, size_t bytes) const {
  static const DriverFunction<DevicePointer, unsigned char, size_t, void*> set("cuMemsetD8Async");
  if (bytes) set(address(data), 0, bytes, stream_);
}

void DeviceMemory::copy(void* to, const void* from, size_t bytes) const {
  static const DriverFunction<DevicePointer, DevicePointer, size_t, void*> move("cuMemcpyAsync");
  if (!bytes) return;
  move(address(to), address(from), bytes, stream_);
  synchronize();
}

void DeviceMemory::synchronize() const {
  static const DriverFunction<void*> wait("cuStreamSynchronize");
  wait(stream_);
}

}  // namespace jaxcb
