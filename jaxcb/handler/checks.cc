#include "jaxcb/handler/checks.h"

#include <cstring>

#include "jaxcb/handler/failure.h"

namespace jaxcb {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

using Bytes = std::vector<char>;

uint64_t next_mark(uint64_t mark) {
  mark = mark * 6364136223846793005u + 1442695040888963407u;
  return mark ^ (mark >> 29);
}

/// A mark that shares no byte with `mark`.
uint64_t opposite_mark(uint64_t mark) { return ~mark; }

uint64_t mark_for(const Element& element, size_t port) {
  return element.mark | element.frame().plan.ports[port].invalid_bits;
}

/// Where a buffer of at least one word is sampled: both ends, and off the middle, which is the
/// start of a row in many arrays.
std::array<size_t, 3> sample_offsets(size_t bytes) {
  size_t words = bytes / kWord;
  return {0, words * 7 / 13 * kWord, (words - 1) * kWord};
}

void mark_samples(const Element& element, size_t port) {
  uint64_t mark = mark_for(element, port);
  size_t bytes = element.bytes[port];
  if (bytes >= kWord) {
    for (size_t at : sample_offsets(bytes)) std::memcpy(element.data[port] + at, &mark, kWord);
  } else if (bytes > 0) {
    std::memcpy(element.data[port], &mark, bytes);
  }
}

/// Whether nothing but a skipped write can explain one marked component.
bool one_component_tells(const PlannedPort& port) {
  bool is_bool = port.dlpack_dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Bool);
  return is_bool || port.component_size >= (port.invalid_bits ? 4 : kWord);
}

bool can_repeat(const Plan& plan) {
  auto is_updated = [](const PlannedPort& port) { return port.role == Role::kUpdated; };
  return plan.pure && std::none_of(plan.ports.begin(), plan.ports.end(), is_updated);
}

void fill(char* data, size_t bytes, uint64_t mark) {
  for (size_t at = 0; at < bytes; at += kWord) {
    std::memcpy(data + at, &mark, std::min(kWord, bytes - at));
  }
}

/// Whether `size` bytes at offset `at` are as `fill` wrote them. They must lie within one word.
bool is_filled(const char* data, size_t at, size_t size, uint64_t mark) {
  return std::memcmp(data + at, reinterpret_cast<const char*>(&mark) + at % kWord, size) == 0;
}

bool holds_mark(const Element& element, size_t port) {
  uint64_t mark = mark_for(element, port);
  size_t bytes = element.bytes[port];
  if (bytes < kWord) return bytes > 0 && is_filled(element.data[port], 0, bytes, mark);
  for (size_t at : sample_offsets(bytes)) {
    if (std::memcmp(element.data[port] + at, &mark, kWord) != 0) return false;
  }
  return true;
}

bool is_all_mark(const Element& element, size_t port) {
  uint64_t mark = mark_for(element, port);
  size_t bytes = element.bytes[port];
  for (size_t at = 0; at < bytes; at += kWord) {
    if (!is_filled(element.data[port], at, std::min(kWord, bytes - at), mark)) return false;
  }
  return true;
}

bool is_fresh_scalar(const Element& element, size_t port) {
  const Frame& frame = element.frame();
  return frame.plan.ports[port].role == Role::kFresh &&
         static_cast<size_t>(frame.buffer(port).rank) == frame.plan.loop_rank;
}

/// Reading a mark would synchronise, so one is looked at only if the function returns a scalar.
void call_on_device(Caller& caller, Element& element) {
  const Frame& frame = element.frame();
  for (size_t port = frame.plan.num_operands; port < frame.plan.ports.size(); ++port) {
    if (is_fresh_scalar(element, port) && caller.may_return_scalar()) {
      frame.memory.put(element.data[port], std::min(element.bytes[port], sizeof(uint32_t)),
                       static_cast<uint32_t>(mark_for(element, port)));
    }
  }
  caller.call(element);
}

void investigate(Caller& caller, Element& element, size_t port) {
  Plan& plan = element.frame().plan;
  size_t bytes = element.bytes[port];
  bool tells = one_component_tells(plan.ports[port]);
  if (!can_repeat(plan)) {
    if (tells || bytes >= kWord) throw Misuse{"unwritten", port};
    return;
  }
  // With fewer bits, right results would often cost a second call.
  if (!tells && bytes < 4) return;

  element.mark = opposite_mark(element.mark);
  for (size_t other = plan.num_operands; other < plan.ports.size(); ++other) {
    Role role = plan.ports[other].role;
    if (role == Role::kFresh)
      fill(element.data[other], element.bytes[other], mark_for(element, other));
    if (role == Role::kZeroed)
      element.frame().memory.zero(element.data[other], element.bytes[other]);
  }
  caller.call(element);
  if (is_all_mark(element, port)) throw Misuse{"unwritten", port};
  if (holds_mark(element, port)) plan.writes_sparsely = true;
}

Bytes read(const Element& element, size_t port) {
  Bytes bytes(element.bytes[port]);
  element.frame().memory.copy(bytes.data(), element.data[port], bytes.size());
  return bytes;
}

void write(const Element& element, size_t port, const Bytes& bytes) {
  element.frame().memory.copy(element.data[port], bytes.data(), bytes.size());
}

/// One call with every fresh result filled with the mark. Inputs are compared, and put back.
void call_filled(Caller& caller, const Element& element, const std::vector<Bytes>& before) {
  const Plan& plan = element.frame().plan;
  for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
    if (plan.ports[port].role == Role::kFresh) {
      Bytes marks(element.bytes[port]);
      fill(marks.data(), marks.size(), mark_for(element, port));
      write(element, port, marks);
    } else {
      write(element, port, before[port]);
    }
  }
  caller.call(element);
  element.frame().memory.synchronize();

  std::optional<size_t> changed;
  for (size_t port = 0; port < plan.num_operands; ++port) {
    if (plan.ports[port].role != Role::kInput || read(element, port) == before[port]) continue;
    write(element, port, before[port]);
    if (!changed) changed = port;
  }
  if (changed) throw Misuse{"changed", *changed};
}

/// The stretches of a result that may be unwritten.
class Suspects {
 public:
  Suspects(const Element& element, size_t port) : port_(port) {
    const Plan& plan = element.frame().plan;
    bool tells = one_component_tells(plan.ports[port]);
    // An effect cannot be repeated, so only a whole word of a narrow type counts against it.
    size_ = tells || plan.pure ? plan.ports[port].component_size : kWord;
    needs_second_call_ = plan.pure && !tells;
    marked_.assign(element.bytes[port] / size_, true);
  }

  /// Clears those that the last call wrote; returns whether any is left.
  bool narrow(const Element& element) {
    Bytes after = read(element, port_);
    uint64_t mark = mark_for(element, port_);
    for (size_t i = 0; i < marked_.size(); ++i) {
      if (marked_[i]) marked_[i] = is_filled(after.data(), i * size_, size_, mark);
    }
    return std::find(marked_.begin(), marked_.end(), true) != marked_.end();
  }

  bool needs_second_call() const { return needs_second_call_; }

  [[noreturn]] void blame(const Plan& plan) const {
    if (std::find(marked_.begin(), marked_.end(), false) == marked_.end()) {
      throw Misuse{"unwritten", port_};
    }
    auto first = std::find(marked_.begin(), marked_.end(), true) - marked_.begin();
    size_t item = static_cast<size_t>(first) * size_ / plan.ports[port_].itemsize;
    throw Misuse{"partly written", port_, static_cast<int64_t>(item)};
  }

 private:
  size_t port_;
  size_t size_;
  bool needs_second_call_;
  std::vector<bool> marked_;
};

}  // namespace

std::string scalar_mark(const Element& element, size_t port) {
  if (!is_fresh_scalar(element, port)) return {};
  uint64_t mark = mark_for(element, port);
  size_t size = std::min(element.bytes[port], element.frame().on_device ? sizeof(uint32_t) : kWord);
  return {reinterpret_cast<const char*>(&mark), size};
}

void call_checked(Caller& caller, Element& element) {
  const Plan& plan = element.frame().plan;
  element.mark = next_mark(element.mark);
  if (element.frame().on_device) return call_on_device(caller, element);

  bool is_sparse = plan.writes_sparsely;
  for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
    if (plan.ports[port].role != Role::kFresh) continue;
    if (is_sparse) {
      fill(element.data[port], element.bytes[port], mark_for(element, port));
    } else {
      mark_samples(element, port);
    }
  }
  caller.call(element);
  for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
    if (plan.ports[port].role != Role::kFresh || !holds_mark(element, port)) continue;
    if (!is_sparse || is_all_mark(element, port)) investigate(caller, element, port);
  }
}

void call_audited(Caller& caller, Element& element) {
  const Plan& plan = element.frame().plan;
  std::vector<Bytes> before(plan.ports.size());
  for (size_t port = 0; port < before.size(); ++port) {
    Role role = plan.ports[port].role;
    if (role == Role::kInput || role == Role::kZeroed || role == Role::kUpdated) {
      before[port] = read(element, port);
    }
  }

  element.mark = next_mark(element.mark);
  call_filled(caller, element, before);
  std::vector<Suspects> doubtful;
  for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
    if (plan.ports[port].role != Role::kFresh) continue;
    Suspects suspects(element, port);
    if (!suspects.narrow(element)) continue;
    if (!suspects.needs_second_call()) suspects.blame(plan);
    doubtful.push_back(std::move(suspects));
  }
  if (doubtful.empty()) return;

  element.mark = opposite_mark(element.mark);
  call_filled(caller, element, before);
  for (Suspects& suspects : doubtful) {
    if (suspects.narrow(element)) suspects.blame(plan);
  }
}

}  // namespace jaxcb
