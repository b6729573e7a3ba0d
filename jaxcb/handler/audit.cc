#include "jaxcb/handler/audit.h"

#include <chrono>
#include <list>
#include <utility>

namespace jaxcb {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr size_t kAlignment = 64;
/// Up to this size, a full audit costs no more than samples do.
constexpr size_t kSmallBuffer = 256;
constexpr size_t kLargestKeptSpare = 4096;
/// The audit may take a twentieth of the function's time.
constexpr int64_t kShareOfTime = 20;
/// Reading the clock would slow a quicker function down, so only some of its calls are timed.
constexpr int64_t kQuickNanoseconds = 2000;
constexpr unsigned kUntimedCalls = 32;

/// An estimate. Beyond the caches, memory is slower, and a copy also faults its pages in.
int64_t nanoseconds_to_audit(size_t bytes) {
  if (bytes > kLargestCopied) return static_cast<int64_t>(bytes / kPageStride * 25);
  return static_cast<int64_t>(bytes / (bytes <= size_t{8} << 20 ? 14 : 4));
}

bool can_repeat(const Plan& plan) {
  auto is_updated = [](const PlannedPort& port) { return port.role == Role::kUpdated; };
  return plan.pure && std::none_of(plan.ports.begin(), plan.ports.end(), is_updated);
}

bool is_fresh_scalar(const Frame& frame, size_t port) {
  return frame.plan.ports[port].role == Role::kFresh &&
         static_cast<size_t>(frame.buffer(port).rank) == frame.plan.loop_rank;
}

}  // namespace

Spare& Spare::operator=(Spare&& other) noexcept {
  std::swap(memory_, other.memory_);
  std::swap(block_, other.block_);
  std::swap(capacity_, other.capacity_);
  return *this;
}

char* Spare::like(const Extent& original, const Memory& memory) {
  size_t needed = original.bytes + kAlignment;
  if (memory_ != &memory || capacity_ < needed) {
    release();
    block_ = static_cast<char*>(memory.allocate(needed));
    memory_ = &memory;
    capacity_ = needed;
  }
  return block_ +
         (reinterpret_cast<uintptr_t>(original.data) - reinterpret_cast<uintptr_t>(block_)) %
             kAlignment;
}

void Spare::release() noexcept {
  if (memory_) std::exchange(memory_, nullptr)->release(block_);
  capacity_ = 0;
}

void Audit::begin(const Element& element, bool debug, bool has_new_ports) {
  frame_ = &element.frame();
  device_ = frame_->on_device ? &frame_->memory : nullptr;
  is_first_frame_ = !frame_->plan.record.has_passed.load(kRelaxed);
  has_passed_one_ = false;
  bool is_new = std::exchange(debug_, debug) != debug || has_new_ports;
  if (is_new) list_buffers(element);
  if (is_new || !is_routine_ || is_first_frame_) is_routine_ = prepare_routine();
}

bool Audit::prepare_routine() {
  if (device_ || has_large_buffer_ || debug_ || is_first_frame_) return false;
  const Plan& plan = frame_->plan;
  for (Input& input : inputs_) {
    if (plan.record.overwrites[input.port].load(kRelaxed)) return false;
    if (plan.ports[input.port].guard == Guard::kShared) return false;
    input.lends_copy = false;
    input.copy = input.spare.like(input.extent, frame_->memory);
  }
  return true;
}

void Audit::list_buffers(const Element& element) {
  const Plan& plan = frame_->plan;
  has_large_buffer_ = false;
  results_.clear();
  inputs_.size = 0;
  for (size_t port = 0; port < element.bytes.size(); ++port) {
    const PlannedPort& planned = plan.ports[port];
    size_t bytes = element.bytes[port];
    bool is_input = planned.guard != Guard::kNone || (debug_ && planned.role == Role::kInput);
    if (bytes == 0 || !(is_input || planned.role == Role::kFresh)) continue;
    has_large_buffer_ |= bytes > kSmallBuffer;
    if (!is_input) {
      results_.push_back({port, &planned, {nullptr, bytes, Depth::kWhole}});
      continue;
    }
    if (inputs_.size == inputs_.items.size()) inputs_.items.emplace_back();
    Input& input = inputs_.items[inputs_.size++];
    input.port = port;
    input.extent = {nullptr, bytes, Depth::kWhole};
  }
}

void Audit::end() noexcept {
  if (is_first_frame_ && has_passed_one_ && !debug_) frame_->plan.record.has_passed = true;
  if (!device_ && !has_large_buffer_) return;
  for (Input& input : inputs_) {
    if (device_ || input.spare.capacity() > kLargestKeptSpare) input.spare.release();
  }
}

void Audit::call_in_general(Caller& caller, Element& element) {
  if (device_ || has_large_buffer_) choose_depths(element);
  has_passed_one_ = false;
  for (Result& result : results_) result.extent.data = element.data[result.port];
  for (Input& input : inputs_) input.extent.data = element.data[input.port];

  element.mark = next_mark(element.mark);
  run(caller, element);
  for (const Result& result : results_) {
    Mark mark = mark_for(result, element);
    if (result.extent.depth != Depth::kNone && mark.survives(result.extent, device_)) {
      investigate(caller, element);
      break;
    }
  }
  has_passed_one_ = true;
}

void Audit::choose_depths(const Element& element) {
  int64_t budget = frame_->plan.record.nanoseconds.load(kRelaxed) / kShareOfTime;
  for (Result& result : results_) {
    result.extent.depth = depth_for(result.extent.bytes, is_first_frame_, budget);
  }
  for (Input& input : inputs_) {
    // To copy for each element what they all share could cost far more than the batch itself.
    bool is_required = is_first_frame_ &&
                       (!has_passed_one_ || frame_->bytes(input.port) ==
                                                element.bytes[input.port] *
                                                    static_cast<size_t>(frame_->num_elements()));
    input.extent.depth = depth_for(input.extent.bytes, is_required, budget);
  }
}

Depth Audit::depth_for(size_t bytes, bool is_required, int64_t& budget) const {
  if (debug_) return Depth::kWhole;
  if (!is_required) {
    if (device_) return Depth::kNone;
    if (bytes <= kSmallBuffer) return Depth::kWhole;
    int64_t cost = nanoseconds_to_audit(bytes);
    if (cost > budget) return Depth::kSamples;
    budget -= cost;
  }
  return bytes > kLargestCopied ? Depth::kPages : Depth::kWhole;
}

/// One call, on marked results and guarded inputs.
void Audit::run(Caller& caller, Element& element) {
  for (const Result& result : results_) {
    Mark mark = mark_for(result, element);
    if (result.extent.depth != Depth::kNone) {
      mark.write(result.extent, device_);
    } else if (is_fresh_scalar(*frame_, result.port) && caller.may_return_scalar()) {
      // It is read only if the function does return a scalar.
      device_->put(result.extent.data, std::min(result.extent.bytes, sizeof(uint32_t)),
                   static_cast<uint32_t>(mark.word));
    }
  }
  for (Input& input : inputs_) guard(input, element);
  try {
    has_large_buffer_ ? time(caller, element) : caller.call(element);
  } catch (...) {
    check_inputs(element);
    throw;
  }
  if (debug_) frame_->memory.synchronize();
  check_inputs(element);
}

void Audit::time(Caller& caller, const Element& element) {
  std::atomic<int64_t>& nanoseconds = frame_->plan.record.nanoseconds;
  int64_t usual = nanoseconds.load(kRelaxed);
  if (usual < kQuickNanoseconds && !is_first_frame_ && ++untimed_calls_ % kUntimedCalls) {
    return caller.call(element);
  }
  auto start = std::chrono::steady_clock::now();
  caller.call(element);
  std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
  // One early return does not make a slow function quick.
  nanoseconds.store(std::max<int64_t>(taken.count(), usual / 2), kRelaxed);
}

void Audit::guard(Input& input, Element& element) {
  const Plan& plan = frame_->plan;
  Extent& extent = input.extent;
  bool is_overwritten = plan.record.overwrites[input.port].load(kRelaxed);
  if (!is_overwritten && extent.depth != Depth::kWhole) {
    input.lends_copy = false;
    input.copy = nullptr;
    if (extent.depth != Depth::kNone) input.checksum = checksum(extent, device_);
    return;
  }
  input.lends_copy =
      is_overwritten || is_first_frame_ || debug_ || plan.ports[input.port].guard == Guard::kShared;
  char* copy = input.spare.like(extent, frame_->memory);
  frame_->memory.upload(copy, extent.data, extent.bytes);
  if (input.lends_copy) element.data[input.port] = copy;
  input.copy = is_overwritten && !debug_ ? nullptr : copy;
}

bool Audit::has_changed(const Input& input) const {
  const Extent& extent = input.extent;
  if (!input.copy) {
    bool is_watched = !input.lends_copy && extent.depth != Depth::kNone;
    return is_watched && checksum(extent, device_) != input.checksum;
  }
  if (!device_) return std::memcmp(input.copy, extent.data, extent.bytes) != 0;
  return checksum({input.copy, extent.bytes, Depth::kWhole}, device_) != checksum(extent, device_);
}

void Audit::check_inputs(const Element& element) {
  std::optional<Misuse> misuse;
  for (const Input& input : inputs_) {
    if (has_changed(input)) repair(input, element, misuse);
  }
  if (misuse) throw *misuse;
}

/// Undoes a write to an input if it can, and has the function get copies of it from now on.
void Audit::repair(const Input& input, const Element& element, std::optional<Misuse>& misuse) {
  const Plan& plan = frame_->plan;
  bool is_passed_twice = false;
  for (size_t port = 0; port < plan.ports.size() && !input.lends_copy; ++port) {
    if (port == input.port || element.data[port] != input.extent.data) continue;
    // XLA has given its memory to an argument that is updated in place.
    if (plan.ports[port].writable() && element.bytes[port]) return;
    is_passed_twice |= plan.ports[port].guard != Guard::kNone;
  }
  if (!debug_) frame_->plan.record.overwrites[input.port] = true;
  is_routine_ = false;
  if (!input.copy) {
    misuse = Misuse{"spoilt", input.port};
    return;
  }
  if (!input.lends_copy) frame_->memory.copy(input.extent.data, input.copy, input.extent.bytes);
  if (!misuse && (debug_ || is_passed_twice)) misuse = Misuse{"changed", input.port};
}

/// A mark has survived. A pure function is called again with other marks before it is blamed.
void Audit::investigate(Caller& caller, Element& element) {
  Plan& plan = frame_->plan;
  auto narrow = [&](const Result& result, Suspects& suspects) {
    return suspects.narrow(result.extent, device_, mark_for(result, element));
  };
  auto blame_if_sure = [&](const Result& result, const Suspects& suspects) {
    if (!suspects.is_beyond_chance()) return;
    plan.record.has_passed = false;
    bool is_unwritten = suspects.is_everything() && result.extent.depth != Depth::kSamples;
    throw Misuse{is_unwritten ? "unwritten" : "partly written", result.port, suspects.first()};
  };

  std::list<std::pair<const Result&, Suspects>> doubts;
  for (const Result& result : results_) {
    Suspects suspects(plan.ports[result.port]);
    if (result.extent.depth == Depth::kNone || !narrow(result, suspects)) continue;
    // A large result of a narrow type meets the mark in every call, which must not all run twice.
    bool is_usual = plan.ports[result.port].component_size < 4 && plan.record.meets_marks &&
                    !suspects.is_beyond_chance() && !debug_;
    if (!can_repeat(plan)) {
      blame_if_sure(result, suspects);
    } else if (!is_usual) {
      doubts.emplace_back(result, std::move(suspects));
    }
  }

  // The second mark shares no byte with the first, so one repeat clears a deterministic function.
  for (bool is_second = true; !doubts.empty(); is_second = false) {
    element.mark = is_second ? ~element.mark : next_mark(element.mark);
    for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
      if (plan.ports[port].role != Role::kZeroed) continue;
      frame_->memory.zero(element.data[port], element.bytes[port]);
    }
    run(caller, element);
    doubts.remove_if([&](auto& doubt) { return !narrow(doubt.first, doubt.second); });
    for (const auto& [result, suspects] : doubts) blame_if_sure(result, suspects);
    if (doubts.empty()) plan.record.meets_marks = true;
  }
}

std::string scalar_mark(const Element& element, size_t port) {
  const Frame& frame = element.frame();
  if (!is_fresh_scalar(frame, port)) return {};
  uint64_t mark = Mark(frame.plan.ports[port], element.mark).word;
  size_t size = std::min(element.bytes[port], frame.on_device ? sizeof(uint32_t) : kWord);
  return {reinterpret_cast<const char*>(&mark), size};
}

}  // namespace jaxcb
