// The little of the CUDA driver that zero_out and debug() need. It is looked up at run time in the
// library that XLA has loaded, so the module links no CUDA.
#pragma once

#include "jaxcb/handler/frame.h"

namespace jaxcb {

class DeviceMemory final : public Memory {
 public:
  explicit DeviceMemory(void* stream) : stream_(stream) {}

  void zero(void* data, size_t bytes) const override;
  void copy(void* to, const void* from, size_t bytes) const override;
  void synchronize() const override;
  void prepare(void*, size_t) const override {}

 private:
  void* stream_;
};

}  // namespace jaxcb
