// Calls a C function on XLA's buffers, without the GIL.
#pragma once

#include "jaxcb/handler/frame.h"

namespace jaxcb {

constexpr size_t kMaxNativeArguments = 32;

class NativeCall final : public Callee {
 public:
  explicit NativeCall(const Frame& frame);

  void call(const Element& element) override;

 private:
  const NativeTarget& target_;
  const std::vector<Word>& words_;
};

}  // namespace jaxcb
