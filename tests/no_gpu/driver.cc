// A stream for jaxcb's real CUDA entry point, the driver functions that it calls, and those that
// CuPy calls for each launch. All work on host memory, and check the stream that they are given.
#include <Python.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "threads.h"
#include "xla/ffi/api/c_api.h"

namespace {

// Each device has its own stream.
constexpr uintptr_t kFirstStream = 0x5000;
constexpr int kInvalid = 400;
void* const kLegacyStream = reinterpret_cast<void*>(1);

XLA_FFI_Error* (*cuda_entry)(XLA_FFI_CallFrame*);
/// XLA's, during a call.
thread_local void* current_stream;
thread_local int current_device;
std::atomic<int> allocations;
std::atomic<int> launches;
std::atomic<int> strays;
std::atomic<int> synchronizations;
std::atomic<int> waits_for_default_stream;
thread_local int pushed_contexts;
thread_local void* recorded_on;

/// The driver may read pageable memory until the stream has been waited for.
thread_local bool is_reading_host;
thread_local const XLA_FFI_CallFrame* current_call;

bool is_in_buffer(const void* address, void** buffers, int64_t count) {
  return std::any_of(buffers, buffers + count, [&](void* pointer) {
    auto* buffer = static_cast<XLA_FFI_Buffer*>(pointer);
    size_t bytes = buffer->dtype == XLA_FFI_DataType_F32 ? 4 : 16;  // At most, for the others.
    for (int64_t axis = 0; axis < buffer->rank; ++axis) bytes *= buffer->dims[axis];
    return (uintptr_t)address - (uintptr_t)buffer->data < bytes;
  });
}

int check_stream(void* stream) { return stream == current_stream ? 0 : kInvalid; }

// A wait with the GIL held can deadlock two devices.
int check_blocking(void* stream) { return PyGILState_Check() ? kInvalid : check_stream(stream); }

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = current_stream;
  return nullptr;
}

}  // namespace

extern "C" {

void set_cuda_entry(XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*)) { cuda_entry = entry; }
int count_allocations() { return allocations; }
int count_launches() { return launches; }
int take_stray_count() { return strays.exchange(0); }
int count_waits_for_default_stream() { return waits_for_default_stream; }
int count_synchronizations() { return synchronizations; }

XLA_FFI_Error* with_stream(XLA_FFI_CallFrame* call) {
  if (call->extension_start) return cuda_entry(call);
  XLA_FFI_DeviceOrdinal_Get_Args device{sizeof(device), nullptr, call->ctx, 0};
  call->api->XLA_FFI_DeviceOrdinal_Get(&device);
  void* stream = reinterpret_cast<void*>(kFirstStream + device.device_ordinal);
  void* outer = std::exchange(current_stream, stream);

  XLA_FFI_Api api = *call->api;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_CallFrame frame = *call;
  frame.api = &api;
  const XLA_FFI_CallFrame* outer_call = std::exchange(current_call, call);
  XLA_FFI_Error* error = cuda_entry(&frame);
  strays += std::exchange(is_reading_host, false);
  current_call = outer_call;
  current_stream = outer;
  return error;
}

void note_work_on(uintptr_t stream) {
  bool is_xlas = stream == kFirstStream + current_device && !check_stream((void*)stream);
  strays += current_stream && !is_xlas;
}

// The next three have the parameters of CuPy's bindings.
int getDevice() { return current_device; }

PyObject* setDevice(int device) {
  current_device = device;
  Py_RETURN_NONE;
}

PyObject* launchKernel(Kernel kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                       unsigned y, unsigned z, unsigned, uintptr_t stream, void** parameters) {
  if (!grid_x || !grid_y || !grid_z || !(x * y * z) || x * y * z > kMostThreads) {
    return PyErr_Format(PyExc_RuntimeError, "CUDA_ERROR_INVALID_VALUE: a bad grid or block");
  }
  ++launches;
  note_work_on(stream);
  run_grid(kernel, parameters, {grid_x, grid_y, grid_z}, {x, y, z});
  Py_RETURN_NONE;
}

int cuMemsetD8Async(void* data, unsigned char value, size_t bytes, void* stream) {
  std::memset(data, value, bytes);
  return check_stream(stream);
}

int cuMemsetD16Async(void* data, uint16_t value, size_t count, void* stream) {
  std::fill_n(static_cast<uint16_t*>(data), count, value);
  return check_stream(stream);
}

int cuMemsetD32Async(void* data, uint32_t value, size_t count, void* stream) {
  std::fill_n(static_cast<uint32_t*>(data), count, value);
  return check_stream(stream);
}

int cuStreamGetCtx(void* stream, void** context) {
  *context = stream;
  return check_stream(stream);
}

int cuCtxPushCurrent_v2(void* context) {
  ++pushed_contexts;
  return check_stream(context);
}

int cuCtxPopCurrent_v2(void**) { return pushed_contexts-- == 1 ? 0 : kInvalid; }

int cuEventCreate(void** event, unsigned) {
  *event = current_stream;
  return 0;
}

int cuEventRecord(void* event, void* stream) {
  recorded_on = stream;
  return pushed_contexts == 1 ? check_stream(event) : kInvalid;
}

int cuStreamWaitEvent(void* stream, void*, unsigned) {
  waits_for_default_stream += std::exchange(recorded_on, nullptr) == kLegacyStream;
  return check_stream(stream);
}

int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream) {
  std::memcpy(to, from, bytes);
  is_reading_host |= !is_in_buffer(from, current_call->args.args, current_call->args.size) &&
                     !is_in_buffer(from, current_call->rets.rets, current_call->rets.size);
  return check_blocking(stream);
}

int cuMemAllocAsync(void** block, size_t bytes, void* stream) {
  *block = std::malloc(bytes);
  ++allocations;
  return check_stream(stream);
}

int cuMemFreeAsync(void* block, void* stream) {
  std::free(block);
  --allocations;
  return check_stream(stream);
}

int cuStreamSynchronize(void* stream) {
  ++synchronizations;
  is_reading_host = false;
  return check_blocking(stream);
}

// Native targets that report the stream that they get.
void stream_third(void* out, void**, void* stream) {
  *static_cast<int32_t*>(out) = static_cast<int32_t>(reinterpret_cast<uintptr_t>(stream));
}

void stream_first(void* stream, void* out) { stream_third(out, nullptr, stream); }
}
