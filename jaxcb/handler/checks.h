// Checks on what a function did to its buffers.
//
// Results are marked before the call with a word that differs from call to call, and is NaN in
// floating types. One that still holds the mark afterwards was not written. Since that could be
// chance, a pure function is called again with another mark before it is blamed.
#pragma once

#include "jaxcb/handler/frame.h"

namespace jaxcb {

/// Finds a result that was never written, in constant time. Only host memory is looked at.
void call_checked(Callee& callee, Element& element);

/// Finds every unwritten element and every changed input, on any platform.
void call_audited(Callee& callee, Element& element);

/// Whether a 0-d result in host memory is as `call_checked` or `call_audited` left it.
bool holds_mark(const Element& element, size_t port);

}  // namespace jaxcb
