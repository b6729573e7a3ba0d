#include "jaxcb/device/entry.h"

#include "jaxcb/device/driver.h"
#include "jaxcb/handler/buffer.h"
#include "jaxcb/handler/execute.h"
#include "jaxcb/handler/ffi.h"
#include "jaxcb/host/float_mode.h"

namespace jaxcb {

XLA_FFI_Error* cuda_handler(XLA_FFI_CallFrame* call_frame) {
  return handle_call(call_frame, [](const XLA_FFI_CallFrame& call, Plan& plan) -> Outcome {
    XLA_FFI_Stream_Get_Args stream{};
    XLA_FFI_DeviceOrdinal_Get_Args device{};
    if (!ask(call, call.api->XLA_FFI_Stream_Get, stream) ||
        !ask(call, call.api->XLA_FFI_DeviceOrdinal_Get, device)) {
      return "jaxcb: XLA gave the CUDA handler no stream or no device";
    }
    DeviceMemory memory(stream.stream);
    try {
      // XLA's streams do not wait for the default one, where CuPy and PyTorch work.
      memory.follow_default_stream();
    } catch (const std::exception& error) {
      return std::string("jaxcb: ") + error.what();
    }
    GradualUnderflow float_mode;
    return execute({plan, call.args.args, call.rets.rets, memory, nullptr, make_buffer_views, true,
                    device.device_ordinal, stream.stream, run_of(call)});
  });
}

}  // namespace jaxcb
