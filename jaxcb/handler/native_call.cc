#include "jaxcb/handler/native_call.h"

#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <utility>

#include "jaxcb/handler/failure.h"
#include "jaxcb/handler/interpreter.h"

namespace jaxcb {
namespace {

template <size_t>
using Register = intptr_t;

// Pointers and integers travel alike in the calling conventions of x86-64 and Arm64. The int is
// garbage for a void function, and then ignored.
template <size_t... kIndex>
int call_with(uintptr_t address, [[maybe_unused]] const intptr_t* words,
              std::index_sequence<kIndex...>) {
  return reinterpret_cast<int (*)(Register<kIndex>...)>(address)(words[kIndex]...);
}

template <size_t kArity>
int call_with_arity(uintptr_t address, const intptr_t* words) {
  return call_with(address, words, std::make_index_sequence<kArity>());
}

template <size_t... kArity>
constexpr auto make_callers(std::index_sequence<kArity...>) {
  return std::array{&call_with_arity<kArity>...};
}

constexpr auto kCallers = make_callers(std::make_index_sequence<kMaxNativeArguments + 1>());

/// The words for this frame's shapes, which the partitioner may have changed.
const std::vector<Word>& words_for_shapes(const Frame& frame) {
  Plan& plan = frame.plan;
  std::vector<int64_t> batch_shape;
  for (size_t axis = 0; axis < plan.batch_rank; ++axis) {
    batch_shape.push_back(frame.batch_size(axis));
  }

  std::lock_guard guard(plan.words_mutex);
  auto known = plan.words_by_shapes.find(batch_shape);
  if (known != plan.words_by_shapes.end()) return known->second;

  Interpreter interpreter;
  if (!interpreter) throw std::runtime_error(Interpreter::kClosedMessage);
  auto words = nb::cast<std::vector<Word>>(plan.hooks.attr("native_words")(batch_shape));
  return plan.words_by_shapes[batch_shape] = std::move(words);
}

}  // namespace

NativeCall::NativeCall(const Frame& frame)
    : target_(*frame.plan.native),
      words_(target_.words_follow_shapes ? words_for_shapes(frame) : target_.words) {}

void NativeCall::call(const Element& element) {
  std::array<intptr_t, kMaxNativeArguments> values;
  size_t count = 0;
  for (const Word& word : words_) {
    intptr_t& value = values[count++];
    switch (word.kind) {
      case Word::Kind::kConstant:
        value = word.value;
        break;
      case Word::Kind::kPort:
        value = reinterpret_cast<intptr_t>(element.data[static_cast<size_t>(word.value)]);
        break;
      case Word::Kind::kPortList:
        value = reinterpret_cast<intptr_t>(element.data.data() + word.value);
        break;
      case Word::Kind::kStream:
        value = reinterpret_cast<intptr_t>(element.frame().stream);
        break;
    }
  }
  int status = kCallers[count](target_.address, values.data());
  if (target_.returns_status && status != 0) throw Misuse{"status", 0, status};
}

}  // namespace jaxcb
