#include "jaxcb/handler/buffer.h"

#include <cstring>

#include "jaxcb/handler/names.h"

namespace jaxcb {
namespace {

// nanobind has DLPack's tensor, but its exporter cannot tell when a consumer lets go.
struct LegacyManagedTensor {
  static constexpr const char* kCapsuleName = "dltensor";

  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(LegacyManagedTensor*);
};

struct VersionedManagedTensor {
  static constexpr const char* kCapsuleName = "dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  uint32_t major_version;
  uint32_t minor_version;
  void* context;
  void (*deleter)(VersionedManagedTensor*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

/// Shared by a Buffer and its exports, so that the use count tells whether any is alive. It holds
/// no Python object, because a consumer may let go without the GIL.
struct Region {
  Layout layout;
  char* data;
  size_t bytes;
  nb::dlpack::device device;
  uintptr_t stream;
  bool writable;
  bool expired = false;
  std::vector<uint64_t> private_copy;
};

template <class Managed>
Any to_capsule(Managed prototype, std::shared_ptr<Region> region, nb::dlpack::dtype dtype) {
  struct Export {
    Managed managed;
    std::shared_ptr<Region> region;
  };
  Layout& layout = region->layout;
  prototype.tensor = {region->data,
                      region->device,
                      static_cast<int32_t>(layout.shape.size()),
                      dtype,
                      layout.shape.data(),
                      layout.strides.data(),
                      0};
  prototype.deleter = [](Managed* managed) { delete static_cast<Export*>(managed->context); };
  auto* owner = new Export{prototype, std::move(region)};
  owner->managed.context = owner;

  // A consumer renames the capsule when it takes over.
  PyObject* capsule = PyCapsule_New(&owner->managed, Managed::kCapsuleName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kCapsuleName)) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kCapsuleName));
    managed->deleter(managed);
  });
  if (!capsule) {
    delete owner;
    throw nb::python_error();
  }
  return nb::steal<Any>(capsule);
}

template <class... Args>
[[noreturn]] void refuse(const char* format, Args&&... args) {
  PyErr_SetObject(PyExc_BufferError, nb::str(format).format(std::forward<Args>(args)...).ptr());
  throw nb::python_error();
}

struct Buffer {
  using Pair = std::pair<int, int>;

  std::shared_ptr<Region> region;
  nb::object dtype;
  nb::dlpack::dtype dlpack_dtype;
  size_t itemsize;

  bool on_host() const { return region->device.device_type == nb::device::cpu::value; }
  Pair device() const { return {region->device.device_type, region->device.device_id}; }

  uintptr_t address() const {
    if (region->expired) {
      refuse("jaxcb.Buffer: used after its call had ended. Copy the values during the call.");
    }
    return reinterpret_cast<uintptr_t>(region->data);
  }

  Sizes byte_strides() const {
    std::vector<int64_t> strides = region->layout.strides;
    for (int64_t& stride : strides) stride *= static_cast<int64_t>(itemsize);
    return to_tuple(strides);
  }

  // XLA would not wait for work on another stream, even if that stream waited for XLA's.
  void check_stream(std::optional<intptr_t> stream) const {
    if (stream == -1 || (on_host() ? !stream : stream == static_cast<intptr_t>(region->stream))) {
      return;
    }
    if (on_host()) refuse("Buffer.__dlpack__: got stream={} for CPU memory. Pass None.", stream);
    refuse(
        "Buffer.__dlpack__: got stream={}, but the buffer belongs to XLA's stream {}, and work on "
        "any other would race with it. Make jaxcb.context().stream the consumer's current stream.",
        stream, region->stream);
  }

  std::shared_ptr<Region> copied_region() const {
    if (!on_host()) {
      refuse("Buffer.__dlpack__: cannot copy CUDA memory. Import it, then copy the array.");
    }
    auto copy = std::make_shared<Region>(*region);
    copy->private_copy.resize(region->bytes / sizeof(uint64_t) + 1);
    copy->data = reinterpret_cast<char*>(copy->private_copy.data());
    if (region->bytes) std::memcpy(copy->data, region->data, region->bytes);
    copy->writable = true;
    return copy;
  }

  Any dlpack(std::optional<intptr_t> stream, std::optional<Pair> max_version,
             std::optional<Pair> dl_device, std::optional<bool> copy) const {
    address();
    check_stream(stream);
    if (dlpack_dtype.bits == 0) {
      refuse("Buffer.__dlpack__: DLPack has no type for {}. Use arrays='numpy'.", dtype);
    }
    if (dl_device && *dl_device != device()) {
      refuse("Buffer.__dlpack__: got dl_device={}, but the buffer is on {}. Import it there.",
             *dl_device, device());
    }
    bool copied = copy.value_or(false);
    std::shared_ptr<Region> exported = copied ? copied_region() : region;
    // The legacy capsule has no read-only flag, but refusing inputs would shut out its consumers.
    if (!max_version || max_version->first < 1) {
      return to_capsule(LegacyManagedTensor{}, std::move(exported), dlpack_dtype);
    }
    VersionedManagedTensor managed{};
    managed.major_version = 1;
    managed.minor_version = 1;
    if (copied) managed.flags |= VersionedManagedTensor::kCopied;
    if (!exported->writable) managed.flags |= VersionedManagedTensor::kReadOnly;
    return to_capsule(managed, std::move(exported), dlpack_dtype);
  }

  nb::object numpy(MakeNumpyView numpy_view, nb::handle wanted_dtype, nb::handle copy) const {
    address();
    if (!on_host()) {
      refuse("Buffer.__array__: the buffer is in CUDA memory. Use arrays='numpy' for NumPy code.");
    }
    nb::capsule owner(
        new std::shared_ptr<Region>(region), "jaxcb.dltensor",
        [](void* shared) noexcept { delete static_cast<std::shared_ptr<Region>*>(shared); });
    nb::object view = numpy_view(region->data, region->layout, dtype, region->writable, owner);
    return nb::module_::import_("numpy").attr("array")(view, wanted_dtype, nb::arg("copy") = copy);
  }

  nb::typed<nb::dict, nb::str, Any> cuda_array_interface() const {
    if (on_host()) throw nb::attribute_error("a CPU buffer has no __cuda_array_interface__");
    nb::dict interface;
    interface["version"] = 3;
    interface["shape"] = to_tuple(region->layout.shape);
    interface["strides"] = byte_strides();
    interface["typestr"] = dtype.attr("str");
    interface["data"] = nb::make_tuple(region->bytes ? address() : 0, !region->writable);
    interface["stream"] = region->stream;
    return interface;
  }
};

class BufferViews final : public Views {
 public:
  BufferViews(const Plan& plan, const ArrayLibrary& library)
      : plan_(plan), library_(library), states_(plan.ports.size()) {
    arrays.resize(states_.size());
  }

  void open(const Element& element) override { element_ = &element; }

  nb::object make(size_t port) override {
    if (library_.kind != ArrayLibrary::Kind::kMovable) return (*library_.make)(buffer_for(port));
    State& state = states_[port];
    char* data = element_->data[port];
    if (state.movable.is_valid() && fits(*state.region, port)) {
      if (data != state.data) state.move_to(data);
      if (shape_of(state.array).equal(state.shape)) return nb::borrow(state.array);
    }
    nb::object made = (*library_.make)(buffer_for(port));
    if (!PyTuple_Check(made.ptr())) return made;  // The library has found that it cannot move one.
    state.movable = std::move(made);
    state.references = count_references(state.movable);
    state.move_to(data);
    state.shape = shape_of(state.array);
    return nb::borrow(state.array);
  }

  bool try_store(size_t port, nb::handle value) override {
    if (!library_.store) return false;
    return nb::cast<bool>(
        (*library_.store)(arrays[port].is_valid() ? arrays[port] : make(port), value));
  }

  void close() override {
    for (nb::object& array : arrays) array.reset();
    for (State& state : states_) {
      if (state.region) state.region->expired = true;
      // Without our references, the region tells whether anybody else's remain.
      if (state.movable.is_valid() && count_references(state.movable) != state.references) {
        state.movable.reset();
      }
    }
  }

  bool is_held(size_t port) const override { return states_[port].is_held(); }

  bool is_any_held() const override {
    return std::any_of(states_.begin(), states_.end(), std::mem_fn(&State::is_held));
  }

  void abandon() noexcept override {
    for (State& state : states_) state.movable.reset();
    close();
  }

  bool has_offspring() const override { return is_any_held(); }

 private:
  struct State {
    std::shared_ptr<Region> region;
    nb::object movable;
    Py_ssize_t references = 0;
    char* data = nullptr;
    nb::handle array;  ///< The part of `movable` that is over `data`.
    nb::object shape;  ///< As it was made, since a function can reshape an array in place.

    bool is_held() const { return !movable.is_valid() && region.use_count() > 1; }

    void move_to(char* to) {
      array = movable[0](reinterpret_cast<uintptr_t>(to));
      data = to;
    }
  };

  static nb::object shape_of(nb::handle array) { return array.attr(names::shape); }

  /// Weak ones count too, since they could reach an array between calls.
  static Py_ssize_t count_references(nb::handle movable) {
    Py_ssize_t count = 0;
    for (Py_ssize_t index = 1; index < PyTuple_GET_SIZE(movable.ptr()); ++index) {
      PyObject* part = PyTuple_GET_ITEM(movable.ptr(), index);
      count += Py_REFCNT(part);
      if (PyType_SUPPORTS_WEAKREFS(Py_TYPE(part))) count += !!*PyObject_GET_WEAKREFS_LISTPTR(part);
    }
    return count;
  }

  bool fits(const Region& region, size_t port) const {
    const Frame& frame = element_->frame();
    const std::vector<int64_t>& shape = region.layout.shape;
    return region.device.device_id == frame.device_id &&
           std::equal(shape.begin(), shape.end(), frame.buffer(port).dims + plan_.loop_rank);
  }

  Buffer buffer_for(size_t index) {
    const Frame& frame = element_->frame();
    const PlannedPort& port = plan_.ports[index];
    // DLPack numbers every CPU 0, whatever XLA calls it.
    nb::dlpack::device device{frame.on_device ? nb::device::cuda::value : nb::device::cpu::value,
                              frame.on_device ? frame.device_id : 0};
    states_[index].region =
        std::make_shared<Region>(Region{Layout(frame, index),
                                        element_->data[index],
                                        element_->bytes[index],
                                        device,
                                        reinterpret_cast<uintptr_t>(frame.stream),
                                        port.writable(),
                                        false,
                                        {}});
    return {states_[index].region, port.dtype, port.dlpack_dtype, port.itemsize};
  }

  const Plan& plan_;
  const ArrayLibrary& library_;
  const Element* element_ = nullptr;
  std::vector<State> states_;
};

}  // namespace

std::unique_ptr<Views> make_buffer_views(const Plan& plan, const ArrayLibrary& library) {
  return std::make_unique<BufferViews>(plan, library);
}

void bind_buffer(nb::module_& module, MakeNumpyView numpy_view) {
  using namespace nb::literals;
  nb::class_<Buffer>(module, "Buffer",
                     "One of XLA's buffers, as a DLPack producer. Valid only during the call.\n\n"
                     "```python\n"
                     "f = jaxcb.buffer_callback(lambda x: -np.from_dlpack(x), arrays='dlpack')\n"
                     "assert f(1.0) == -1\n"
                     "```")
      .def_ro("dtype", &Buffer::dtype, "The NumPy dtype.",
              nb::sig("def dtype(self) -> numpy.dtype[typing.Any]"))
      .def_prop_ro(
          "shape", [](const Buffer& self) { return to_tuple(self.region->layout.shape); },
          "The size of each axis.")
      .def_prop_ro("strides", &Buffer::byte_strides, "In bytes, as in NumPy.")
      .def_prop_ro(
          "ndim", [](const Buffer& self) { return self.region->layout.shape.size(); },
          "The number of axes.")
      .def_prop_ro(
          "size", [](const Buffer& self) { return self.region->bytes / self.itemsize; },
          "The number of elements.")
      .def_prop_ro(
          "nbytes", [](const Buffer& self) { return self.region->bytes; }, "The number of bytes.")
      .def_prop_ro(
          "writeable", [](const Buffer& self) { return self.region->writable; },
          "False for an input.")
      .def_prop_ro("ptr", &Buffer::address, "The address of the first element.")
      .def_prop_ro("__cuda_array_interface__", &Buffer::cuda_array_interface)
      .def(
          "__array__",
          [numpy_view](const Buffer& self, nb::handle dtype, nb::handle copy) {
            return self.numpy(numpy_view, dtype, copy);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none(),
          nb::sig("def __array__(self, dtype: typing.Any = None, copy: bool | None = None) -> "
                  "numpy.typing.NDArray[typing.Any]"))
      .def("__dlpack__", &Buffer::dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("_private_copy",
           [](const Buffer& self) {
             return Buffer{self.copied_region(), self.dtype, self.dlpack_dtype, self.itemsize};
           })
      .def("__dlpack_device__", &Buffer::device)
      .def("__repr__", [](const Buffer& self) {
        return nb::str("Buffer(shape={}, dtype={}, device={}, {})")
            .format(to_tuple(self.region->layout.shape), self.dtype,
                    self.on_host() ? "cpu" : "cuda",
                    self.region->expired    ? "expired"
                    : self.region->writable ? "writable"
                                            : "read-only");
      });
}

}  // namespace jaxcb
