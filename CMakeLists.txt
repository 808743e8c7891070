cmake_minimum_required(VERSION 3.20)
project(framework_infer LANGUAGES NONE)

# Where the kernels cannot be built the package still installs, and the native engine runs on its reference kernels.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found; installing without the compiled kernels.")
  return()
endif()
enable_language(CXX)

include(CheckCXXSourceCompiles)
set(CMAKE_CXX_STANDARD 20)
check_cxx_source_compiles("
  #include <sys/mman.h>
  #if !defined(__x86_64__) && !defined(__aarch64__)
  #error
  #elif defined(__clang__) ? __clang_major__ < 13 : __GNUC__ < 11
  #error
  #endif
  int main() {}" KERNELS_SUPPORTED)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT KERNELS_SUPPORTED OR NOT Python_Development.Module_FOUND)
  message(WARNING "The compiled kernels need x86-64 or Arm64, a POSIX system, GCC 11 or Clang 13, and Python's "
                  "headers; installing without them.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)

set(CSRC backends/framework_native/kernels/csrc)
add_subdirectory(${CSRC} kernels)
nanobind_add_module(_cpu ${CSRC}/module.cpp)
target_link_libraries(_cpu PRIVATE kernels)
install(TARGETS _cpu LIBRARY DESTINATION framework_native/kernels)
