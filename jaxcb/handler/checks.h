// Checks on what a function did to its buffers.
//
// Results are marked before the call with a word that differs from call to call, and is NaN in
// floating types. One that still holds the mark afterwards was not written. Since that could be
// chance, a pure function is called again with another mark before it is blamed.
#pragma once

#include "jaxcb/handler/frame.h"

namespace jaxcb {

/// Finds a result in host memory that was never written. It takes constant time, unless the
/// function has been seen to write only here and there.
void call_checked(Caller& caller, Element& element);

/// Finds every unwritten element and every changed input, on any platform.
void call_audited(Caller& caller, Element& element);

/// The bytes that a 0-d result starts with until it is written; empty for any other result.
std::string scalar_mark(const Element& element, size_t port);

}  // namespace jaxcb
