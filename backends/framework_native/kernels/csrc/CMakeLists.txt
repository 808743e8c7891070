# The kernels as a library without Python, so that they can also be cross-compiled and tested alone.
add_library(kernels STATIC
  adapter.cpp arena.cpp attention.cpp attention_work.cpp cpu.cpp experts.cpp matrix.cpp program.cpp recurrence.cpp
  runtime.cpp sampler.cpp short_conv.cpp thread_pool.cpp weight_blocks.cpp
  program_rows.cpp quantised_matrix.cpp)
find_package(Threads REQUIRED)
target_link_libraries(kernels PUBLIC Threads::Threads)
target_include_directories(kernels PUBLIC .)

# Every rounding must be the one written in the source, whatever flags the environment brings.
function(exact_arithmetic target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra -fno-fast-math -ffp-contract=off -fno-math-errno)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endfunction()
exact_arithmetic(kernels)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT vector/kernels.cpp vector/quantised.cpp)
  exact_arithmetic(kernels_${name})
  target_compile_definitions(kernels_${name} PRIVATE ISA_NAME=${name} ISA_HEADER="${name}.h")
  # GCC's expression replacement moves multiply-adds away from their loads, and runs out of registers.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # For the dot product alone. The tests also run this build on a processor of Armv8.0.
  add_instruction_set(neon -march=armv8.2-a+dotprod)
else()
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512bf16 -mfma -mf16c -mprfchw)
endif()
