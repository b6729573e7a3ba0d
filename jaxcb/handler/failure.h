// From a C++ or Python exception to the text of the error that XLA reports.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "jaxcb/handler/frame.h"

namespace jaxcb {

/// An error's text, or nothing for success.
using Outcome = std::optional<std::string>;

/// Thrown for a fault that the handler finds. jaxcb/_base/errors.py words it.
struct Misuse {
  const char* kind;
  size_t port = 0;
  int64_t detail = 0;
};

/// Reports the exception being handled, and makes `views` (which may be null) safe to keep.
/// Needs the GIL. `clean_up` runs after the report, and must not throw.
std::string report_failure(const Element& element, Views* views,
                           const std::function<void()>& clean_up = {}) noexcept;
std::string report_failure_without_gil(const Element& element) noexcept;

}  // namespace jaxcb
