#include "jaxcb/host/entry.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "jaxcb/handler/buffer.h"
#include "jaxcb/handler/execute.h"
#include "jaxcb/handler/ffi.h"
#include "jaxcb/host/float_mode.h"
#include "jaxcb/host/numpy_views.h"

namespace jaxcb {
namespace {

class HostMemory final : public Memory {
 public:
  void zero(void* data, size_t bytes) const override {
    if (bytes) std::memset(data, 0, bytes);
  }

  void put(void* data, size_t bytes, uint32_t value) const override {
    std::memcpy(data, &value, bytes);
  }

  void copy(void* to, const void* from, size_t bytes) const override {
    if (bytes) std::memcpy(to, from, bytes);
  }

  void upload(void* to, const void* from, size_t bytes) const override { copy(to, from, bytes); }

  void synchronize() const override {}

  void* allocate(size_t bytes) const override {
    void* block = ::operator new(bytes);
    if (bytes >= kLargeBuffer) prepare(block, bytes);
    return block;
  }

  void release(void* block) const noexcept override { ::operator delete(block); }

  // Writing a large new result is mostly page faults. NumPy asks for huge pages for one of this
  // size, and XLA does not.
  void prepare([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) const override {
#ifdef MADV_HUGEPAGE
    auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    size_t skipped = -reinterpret_cast<uintptr_t>(data) % page;
    madvise(static_cast<char*>(data) + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
  }
};

constexpr HostMemory kHostMemory;

/// XLA's own intra-op threads.
class XlaPool final : public Pool {
 public:
  explicit XlaPool(const XLA_FFI_CallFrame& call) : call_(call) {}

  int64_t size() const override {
    int64_t threads = 0;
    XLA_FFI_ThreadPool_NumThreads_Args args{};
    args.num_threads = &threads;
    return ask(call_, call_.api->XLA_FFI_ThreadPool_NumThreads, args) ? threads : 0;
  }

  void schedule(std::function<void()> task) const override {
    using Task = std::function<void()>;
    XLA_FFI_ThreadPool_Schedule_Args args{};
    args.data = new Task(std::move(task));
    args.task = [](void* data) {
      GradualUnderflow float_mode;
      (*std::unique_ptr<Task>(static_cast<Task*>(data)))();
    };
    if (!ask(call_, call_.api->XLA_FFI_ThreadPool_Schedule, args)) {
      delete static_cast<Task*>(args.data);
    }
  }

 private:
  const XLA_FFI_CallFrame& call_;
};

std::unique_ptr<Views> make_views(const Plan& plan, const ArrayLibrary& library) {
  bool is_over_buffers = library.kind == ArrayLibrary::Kind::kOverBuffers;
  return (is_over_buffers ? make_buffer_views : make_numpy_views)(plan, library);
}

}  // namespace

XLA_FFI_Error* cpu_handler(XLA_FFI_CallFrame* call_frame) {
  return handle_call(call_frame, [](const XLA_FFI_CallFrame& call, Plan& plan) {
    XLA_FFI_DeviceOrdinal_Get_Args device{};
    ask(call, call.api->XLA_FFI_DeviceOrdinal_Get, device);
    XlaPool pool(call);
    GradualUnderflow float_mode;
    return execute({plan, call.args.args, call.rets.rets, kHostMemory, &pool, make_views, false,
                    device.device_ordinal, nullptr, run_of(call)});
  });
}

Outcome execute_on_arrays(Plan& plan,
                          std::vector<std::pair<uintptr_t, std::vector<int64_t>>> arrays) {
  std::vector<XLA_FFI_Buffer> buffers(plan.ports.size());
  std::vector<void*> pointers;
  for (size_t port = 0; port < buffers.size(); ++port) {
    auto& [address, shape] = arrays.at(port);
    buffers[port].data = reinterpret_cast<void*>(address);
    buffers[port].rank = static_cast<int64_t>(shape.size());
    buffers[port].dims = shape.data();
    pointers.push_back(&buffers[port]);
  }
  GradualUnderflow float_mode;
  return execute({plan, pointers.data(), pointers.data() + plan.num_operands, kHostMemory, nullptr,
                  make_views, false, 0, nullptr, std::nullopt});
}

}  // namespace jaxcb
