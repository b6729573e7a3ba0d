// The little of the CUDA driver that the handler needs. It is looked up at run time in the
// library that XLA has loaded, so the module links no CUDA.
#pragma once

#include "jaxcb/handler/frame.h"

namespace jaxcb {

class DeviceMemory final : public Memory {
 public:
  explicit DeviceMemory(void* stream) : stream_(stream) {}

  void zero(void* data, size_t bytes) const override;
  void put(void* data, size_t bytes, uint32_t value) const override;
  void copy(void* to, const void* from, size_t bytes) const override;
  void upload(void* to, const void* from, size_t bytes) const override;
  void synchronize() const override;
  void* allocate(size_t bytes) const override;
  void release(void* block) const noexcept override;
  void prepare(void*, size_t) const override {}

  /// Makes later work on the stream wait for what the default stream has now. The host does not.
  void follow_default_stream() const;

 private:
  void* stream_;
};

}  // namespace jaxcb
