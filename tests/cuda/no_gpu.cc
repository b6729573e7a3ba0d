// Stands in for the GPU, and for nothing else: a stream for jaxcb's real CUDA entry point, and
// the three driver functions that it calls, on host memory. Linked with the driver's soname.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/c_api.h"

namespace {

// Each device has its own stream.
constexpr uintptr_t kFirstStream = 0x5000;

XLA_FFI_Error* (*cuda_entry)(XLA_FFI_CallFrame*);
thread_local void* current_stream;
std::atomic<int> synchronizations;

int check_stream(void* stream) { return stream == current_stream ? 0 : 400; }

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = current_stream;
  return nullptr;
}

}  // namespace

extern "C" {

void set_cuda_entry(XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*)) { cuda_entry = entry; }
int count_synchronizations() { return synchronizations; }

XLA_FFI_Error* with_stream(XLA_FFI_CallFrame* call) {
  if (call->extension_start) return cuda_entry(call);
  XLA_FFI_DeviceOrdinal_Get_Args device{sizeof(device), nullptr, call->ctx, 0};
  call->api->XLA_FFI_DeviceOrdinal_Get(&device);
  current_stream = reinterpret_cast<void*>(kFirstStream + device.device_ordinal);

  XLA_FFI_Api api = *call->api;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_CallFrame frame = *call;
  frame.api = &api;
  return cuda_entry(&frame);
}

int cuMemsetD8Async(void* data, unsigned char value, size_t bytes, void* stream) {
  std::memset(data, value, bytes);
  return check_stream(stream);
}

int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream) {
  std::memcpy(to, from, bytes);
  return check_stream(stream);
}

int cuStreamSynchronize(void* stream) {
  ++synchronizations;
  return check_stream(stream);
}

// Native targets that report the stream that they get.
void stream_third(void* out, void**, void* stream) {
  *static_cast<int32_t*>(out) = static_cast<int32_t>(reinterpret_cast<uintptr_t>(stream));
}

void stream_first(void* stream, void* out) { stream_third(out, nullptr, stream); }
}
