cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES NONE)

# A missing compiler or header is not an error: the worker then falls back to the reference back end.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler found: Octavo is installed without its cpu back end.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)  # for scripts/check_spills.py

# scikit-build-core names this folder, and find_package fails outright if the headers are not in it.
if(NOT EXISTS "${Python_INCLUDE_DIR}/Python.h")
  message(WARNING "Python's headers were not found: Octavo is installed without its cpu back end.")
  return()
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(src kernels/octavo_kernels/cpu/src)
nanobind_add_module(
  _native ${src}/bindings.cpp ${src}/adapter_bindings.cpp ${src}/attention_bindings.cpp
  ${src}/expert_bindings.cpp ${src}/matrix_bindings.cpp ${src}/recurrence_bindings.cpp
  ${src}/attention_plan.cpp ${src}/instruction_sets.cpp ${src}/thread_pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# Compiles a kernel source for an instruction set, as the table octavo::<name>_kernels.
function(add_table name source)
  add_library(${name} OBJECT ${src}/${source})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE OCTAVO_TABLE=${name}_kernels)
  # No automatic FMA contraction: it could make two tile shapes round differently.
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  # On Arm, GCC's scheduling before it allocates registers makes the inner loops spill.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(_native PRIVATE ${name})
  target_compile_definitions(_native PRIVATE OCTAVO_HAS_${name})
endfunction()

add_table(portable kernels.cpp)
add_table(portable_quantized quantized_kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512dq -mavx512bw -mfma -mf16c)
  add_table(avx2 kernels.cpp ${avx2})
  add_table(avx512 kernels.cpp ${avx512})
  add_table(avx2_quantized quantized_kernels.cpp ${avx2})
  add_table(avx512_quantized quantized_kernels.cpp ${avx512})
  add_table(avx512_vnni_quantized quantized_kernels.cpp ${avx512} -mavx512vnni)
  # GCC before 11, Clang before 12 and old assemblers lack these. The default then stays float32.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS "-mavxvnni -mavx512bf16 -mamx-tile -mamx-bf16")
  check_cxx_source_compiles([[int main() { asm("tdpbf16ps %tmm2, %tmm1, %tmm0");
                                           asm("%{vex%} vpdpbusd %%ymm2, %%ymm1, %%ymm0" :); }]]
                            HAS_NEW_INSTRUCTIONS)
  if(HAS_NEW_INSTRUCTIONS)
    add_table(avx_vnni_quantized quantized_kernels.cpp ${avx2} -mavxvnni)
    add_table(avx512_bf16 kernels.cpp ${avx512} -mavx512bf16)
    add_table(amx kernels.cpp ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_table(arm_dotprod_quantized quantized_kernels.cpp -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION octavo_kernels/cpu)
