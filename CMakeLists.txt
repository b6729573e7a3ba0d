cmake_minimum_required(VERSION 3.19...4.0)
project(jaxcb LANGUAGES CXX)

option(JAXCB_WERROR "Treat compiler warnings as errors" OFF)
option(JAXCB_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

# Only jaxlib's headers are needed, so it is located without being imported.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(_core FREE_THREADED NOMINSIZE LTO NB_SUPPRESS_WARNINGS
  jaxcb/_core.cc
  jaxcb/device/driver.cc
  jaxcb/device/entry.cc
  jaxcb/handler/audit.cc
  jaxcb/handler/buffer.cc
  jaxcb/handler/execute.cc
  jaxcb/handler/failure.cc
  jaxcb/handler/ffi.cc
  jaxcb/handler/interpreter.cc
  jaxcb/handler/interrupts.cc
  jaxcb/handler/marks.cc
  jaxcb/handler/native_route.cc
  jaxcb/handler/plan.cc
  jaxcb/handler/python_call.cc
  jaxcb/handler/python_route.cc
  jaxcb/handler/running_call.cc
  jaxcb/handler/shared_work.cc
  jaxcb/host/entry.cc
  jaxcb/host/numpy_views.cc
  jaxcb/host/ufunc_route.cc)
target_include_directories(_core PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(_core SYSTEM PRIVATE "${JAXLIB_DIR}/include" ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_core PRIVATE -Wall -Wextra -Wshadow)

if(JAXCB_WERROR)
  target_compile_options(_core PRIVATE -Werror)
endif()
if(JAXCB_SANITIZE)
  target_compile_options(_core PRIVATE
    -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_link_options(_core PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS _core LIBRARY DESTINATION jaxcb)

# Writing the type stub means importing the module, which these builds do not allow.
if(NOT JAXCB_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  # Python has no name for a capsule's type before 3.13.
  set(STUB_PATTERNS "${CMAKE_CURRENT_BINARY_DIR}/stub_patterns")
  file(WRITE "${STUB_PATTERNS}" "(?P<name>[a-z]+_handler)$:\n    \\name: object\n")
  nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core INCLUDE_PRIVATE
                    PATTERN_FILE "${STUB_PATTERNS}" PYTHON_PATH $<TARGET_FILE_DIR:_core>)
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION jaxcb)
endif()
