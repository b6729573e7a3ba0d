#include "jaxcb/handler/ffi.h"

namespace jaxcb {
namespace {

XLA_FFI_Error* make_error(const XLA_FFI_CallFrame& call, const char* message) {
  XLA_FFI_Error_Create_Args args{sizeof(args), nullptr, message, XLA_FFI_Error_Code_INTERNAL};
  return call.api->XLA_FFI_Error_Create(&args);
}

Plan* find_plan(const XLA_FFI_Attrs& attributes) {
  if (attributes.size != 1 || attributes.types[0] != XLA_FFI_AttrType_SCALAR) return nullptr;
  const auto& key = *static_cast<const XLA_FFI_Scalar*>(attributes.attrs[0]);
  if (key.dtype != XLA_FFI_DataType_S64) return nullptr;
  return Plan::find(*static_cast<const uint64_t*>(key.value));
}

// An ordered call has a token after its buffers.
bool fits(const XLA_FFI_CallFrame& call, const Plan& plan) {
  return static_cast<size_t>(call.args.size) >= plan.num_operands &&
         static_cast<size_t>(call.rets.size) >= plan.ports.size() - plan.num_operands;
}

}  // namespace

XLA_FFI_Error* handle_call(XLA_FFI_CallFrame* call,
                           Outcome (*run)(const XLA_FFI_CallFrame& call, Plan& plan)) noexcept {
  if (auto* extension = call->extension_start;
      extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    // Not command-buffer compatible: a captured graph would not run the function again.
    metadata.traits = 0;
    return nullptr;
  }

  Plan* plan = find_plan(call->attrs);
  if (!plan || !fits(*call, *plan)) {
    return make_error(*call,
                      "jaxcb: this computation calls a function that the process does not have. "
                      "Callbacks cannot be serialised; trace the program again here.");
  }
  Outcome outcome = run(*call, *plan);
  return outcome ? make_error(*call, outcome->c_str()) : nullptr;
}

}  // namespace jaxcb
