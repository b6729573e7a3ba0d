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

/// Describes arrays as XLA would.
class Buffers {
 public:
  Buffers(const Plan& plan, HostArrays& arrays) : buffers_(plan.ports.size()) {
    for (size_t port = 0; port < buffers_.size(); ++port) {
      auto& [address, shape] = arrays.at(port);
      buffers_[port].data = reinterpret_cast<void*>(address);
      buffers_[port].rank = static_cast<int64_t>(shape.size());
      buffers_[port].dims = shape.data();
      pointers_.push_back(&buffers_[port]);
    }
  }

  void*& data(size_t port) { return buffers_[port].data; }
  void* const* from(size_t port) const { return pointers_.data() + port; }

 private:
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
};

/// `frame` is over `buffers`, which are moved to its device for the call.
Outcome execute_on_copies(const Frame& frame, Buffers& buffers) {
  const Memory& memory = frame.memory;
  auto release = [&](void* block) { memory.release(block); };
  std::vector<std::unique_ptr<void, decltype(release)>> copies;
  std::vector<void*> originals;
  for (size_t port = 0; port < frame.plan.ports.size(); ++port) {
    size_t bytes = frame.bytes(port);
    copies.emplace_back(memory.allocate(std::max<size_t>(bytes, 1)), release);
    originals.push_back(std::exchange(buffers.data(port), copies.back().get()));
    if (port < frame.plan.num_operands) memory.upload(buffers.data(port), originals.back(), bytes);
  }
  Outcome outcome = execute(frame);
  memory.synchronize();
  for (size_t port = frame.plan.num_operands; !outcome && port < originals.size(); ++port) {
    memory.copy(originals[port], buffers.data(port), frame.bytes(port));
  }
  return outcome;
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

Outcome execute_on_arrays(Plan& plan, HostArrays arrays, int32_t device_id) {
  Buffers buffers(plan, arrays);
  GradualUnderflow float_mode;
  return execute({plan, buffers.from(0), buffers.from(plan.num_operands), kHostMemory, nullptr,
                  make_views, false, device_id, nullptr, std::nullopt});
}

Outcome execute_nested_on_arrays(Plan& plan, HostArrays arrays, bool on_device) {
  const Frame* outer = this_thread().frame;
  if (!outer || (on_device && !outer->on_device)) return "jaxcb: no such frame is running";
  Buffers buffers(plan, arrays);
  Frame frame{plan,
              buffers.from(0),
              buffers.from(plan.num_operands),
              on_device ? outer->memory : kHostMemory,
              outer->pool,
              on_device ? outer->make_views : make_views,
              on_device,
              outer->device_id,
              on_device ? outer->stream : nullptr,
              outer->run};
  return on_device ? execute_on_copies(frame, buffers) : execute(frame);
}

}  // namespace jaxcb
