// Attribute names that calls look up. They are made on import, because with no GIL a thread that
// waits for a static variable's first use can deadlock against the garbage collector.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxcb::names {

inline nanobind::handle exit, shape;

inline void intern() {
  exit = PyUnicode_InternFromString("__exit__");
  shape = PyUnicode_InternFromString("shape");
}

}  // namespace jaxcb::names
