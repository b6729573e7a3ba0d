// One entry of XLA into the handler, which is a frame, and one batch element of it.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "jaxcb/handler/plan.h"
#include "xla/ffi/api/c_api.h"

namespace jaxcb {

struct ArrayLibrary;
class Views;

/// The memory operations of a platform, ordered on the call's stream. They throw on failure.
class Memory {
 public:
  virtual void zero(void* data, size_t bytes) const = 0;
  /// Writes the first 1, 2 or 4 bytes of a value.
  virtual void put(void* data, size_t bytes, uint32_t value) const = 0;
  /// Either side may be host memory. The copy is complete on return.
  virtual void copy(void* to, const void* from, size_t bytes) const = 0;
  /// It does not wait for the stream. Host memory that it reads must last until that is done.
  virtual void upload(void* to, const void* from, size_t bytes) const = 0;
  virtual void synchronize() const = 0;
  virtual void* allocate(size_t bytes) const = 0;
  virtual void release(void* block) const noexcept = 0;
  static constexpr size_t kLargeBuffer = size_t{4} << 20;
  /// Announces that a large buffer is about to be written for the first time.
  virtual void prepare(void* data, size_t bytes) const = 0;

 protected:
  ~Memory() = default;
};

/// Threads that can help with the elements of a parallel call.
class Pool {
 public:
  virtual int64_t size() const = 0;
  /// The task may start at any later time, or never.
  virtual void schedule(std::function<void()> task) const = 0;

 protected:
  ~Pool() = default;
};

struct Frame {
  Plan& plan;
  void* const* operands;  ///< XLA_FFI_Buffer pointers, as XLA lists them.
  void* const* results;
  const Memory& memory;
  const Pool* pool;  ///< May be null.
  std::unique_ptr<Views> (*make_views)(const Plan&, const ArrayLibrary&);
  bool on_device;
  int32_t device_id;
  void* stream;
  std::optional<int64_t> run;  ///< XLA's number for this run of the program, if it gives one.
  mutable int64_t number = 0;  ///< Given on demand, by `frame_number`.

  const XLA_FFI_Buffer& buffer(size_t port) const {
    void* entry = port < plan.num_operands ? operands[port] : results[port - plan.num_operands];
    return *static_cast<const XLA_FFI_Buffer*>(entry);
  }

  /// The size of a port's buffer without its first `from_axis` axes.
  size_t bytes(size_t port, size_t from_axis = 0) const {
    const XLA_FFI_Buffer& whole = buffer(port);
    size_t size = plan.ports[port].itemsize;
    for (auto axis = static_cast<int64_t>(from_axis); axis < whole.rank; ++axis) {
      size *= static_cast<size_t>(whole.dims[axis]);
    }
    return size;
  }

  /// Read from the buffers and not the plan, since the partitioner may have cut the batch.
  int64_t batch_size(size_t axis) const {
    for (size_t port = plan.ports.size(); port-- > 0;) {
      if (int64_t size = buffer(port).dims[axis]; size != 1) return size;
    }
    return 1;
  }

  std::vector<int64_t> batch_shape() const {
    std::vector<int64_t> shape;
    for (size_t axis = 0; axis < plan.batch_rank; ++axis) shape.push_back(batch_size(axis));
    return shape;
  }

  int64_t num_elements() const {
    int64_t count = 1;
    for (size_t axis = 0; axis < plan.loop_rank; ++axis) count *= batch_size(axis);
    return count;
  }
};

/// The shape and strides (in items) of the array that the function sees for a port.
struct Layout {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  Layout() = default;

  Layout(const Frame& frame, size_t port) {
    const XLA_FFI_Buffer& whole = frame.buffer(port);
    shape.assign(whole.dims + frame.plan.loop_rank, whole.dims + whole.rank);
    strides.resize(shape.size());
    size_t first_fortran_axis = frame.plan.ports[port].fortran
                                    ? frame.plan.batch_rank - frame.plan.loop_rank
                                    : shape.size();
    int64_t stride = 1;
    auto place = [&](size_t axis) {
      strides[axis] = stride;
      stride *= std::max<int64_t>(shape[axis], 1);
    };
    for (size_t axis = first_fortran_axis; axis < shape.size(); ++axis) place(axis);
    for (size_t axis = first_fortran_axis; axis-- > 0;) place(axis);
  }
};

/// A cursor over the batch elements of a frame. One per thread, reused to avoid allocation.
class Element {
 public:
  /// Returns false if the ports and their sizes are those of the last frame, as in a loop.
  bool attach(const Frame& frame) {
    frame_ = &frame;
    if (frame.plan.serial == plan_serial_ && frame.plan.batch_rank == 0) return false;
    plan_serial_ = frame.plan.serial;
    index.assign(frame.plan.loop_rank, 0);
    batch_shape_.resize(index.size());
    for (size_t axis = 0; axis < index.size(); ++axis) batch_shape_[axis] = frame.batch_size(axis);
    data.resize(frame.plan.ports.size());
    bytes.resize(data.size());
    for (size_t port = 0; port < data.size(); ++port) bytes[port] = frame.bytes(port, index.size());
    return true;
  }

  void seek(int64_t position) {
    if (!index.empty()) return seek_in_batch(position);
    for (size_t port = 0; port < data.size(); ++port) {
      data[port] = static_cast<char*>(frame_->buffer(port).data);
    }
  }

  const Frame& frame() const { return *frame_; }

  std::vector<int64_t> index;
  std::vector<char*> data;  ///< By port.
  std::vector<size_t> bytes;
  uint64_t mark = 0;  ///< What unwritten results hold; see marks.h.

 private:
  void seek_in_batch(int64_t position) {
    for (size_t axis = index.size(); axis-- > 1;) {
      index[axis] = position % batch_shape_[axis];
      position /= batch_shape_[axis];
    }
    index[0] = position;

    for (size_t port = 0; port < data.size(); ++port) {
      const XLA_FFI_Buffer& whole = frame_->buffer(port);
      int64_t offset = 0;
      for (size_t axis = 0; axis < index.size(); ++axis) {
        if (whole.dims[axis] != 1) offset = offset * whole.dims[axis] + index[axis];
      }
      data[port] = static_cast<char*>(whole.data) + static_cast<size_t>(offset) * bytes[port];
    }
  }

  const Frame* frame_ = nullptr;
  uint64_t plan_serial_ = 0;
  std::vector<int64_t> batch_shape_;
};

/// Calls the user's function on one element; throws if it fails.
class Caller {
 public:
  virtual void call(const Element& element) = 0;
  /// Whether the function could return a scalar in place of writing it.
  virtual bool may_return_scalar() const { return false; }

 protected:
  ~Caller() = default;
};

}  // namespace jaxcb
