# Builds the CPU kernels once for each instruction set. With no C++ compiler the install goes on without them.
cmake_minimum_required(VERSION 3.18)
project(pallasite LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "Found neither GCC nor Clang: Pallasite will run on plain XLA, which is slower on a CPU.")
  return()
endif()
enable_language(CXX)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)
file(GLOB SOURCES CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/cpu_kernels cpu_kernels/*.cc)
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
include(CheckCXXSymbolExists)

# Separate libraries, so that the linker can never hand one build a wider one's copy of an inline function.
# A build takes the flags of the one that it EXTENDS. If it names its OWN sources, it takes that one's other objects.
function(add_kernels name)
  cmake_parse_arguments(ARG "" "EXTENDS" "OWN;FLAGS" ${ARGN})
  set(flags ${${ARG_EXTENDS}_flags} ${ARG_FLAGS})
  set(${name}_flags ${flags} PARENT_SCOPE)
  add_library(${name} MODULE)
  foreach(source IN LISTS SOURCES)
    if(ARG_OWN AND NOT source IN_LIST ARG_OWN)
      set(object ${${ARG_EXTENDS}_${source}_object})
    else()
      set(object ${name}_${source})
      add_library(${object} OBJECT cpu_kernels/${source})
      set_target_properties(${object} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
      target_compile_features(${object} PRIVATE cxx_std_17)
      if(source STREQUAL bindings.cc)  # the headers move with each install, which would rebuild the rest too
        target_include_directories(${object} SYSTEM PRIVATE ${JAXLIB}/include)
      endif()
      # Contraction is off because the compiler could fuse differently for different row counts.
      target_compile_options(${object} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${flags})
    endif()
    set(${name}_${source}_object ${object} PARENT_SCOPE)
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${object}>)
  endforeach()
  set_target_properties(${name} PROPERTIES PREFIX "libkernels_" SUFFIX ".so")
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION pallasite/cpu_kernels)
endfunction()

set(INTEGER_PRODUCTS matmul_integers.cc matmul_scaled.cc)
set(FLOAT_PRODUCTS matmul_floats.cc bfloat16_matrix.cc)
set(INTEGER_ATTENTION attention_fixed_point.cc latent.cc latent_softmax.cc)
set(NEWEST_PRODUCTS ${FLOAT_PRODUCTS} matmul_integers.cc attention.cc cache.cc)
add_kernels(portable)

check_cxx_symbol_exists(__aarch64__ "" IS_ARM)
if(IS_ARM)
  add_kernels(dotprod EXTENDS portable OWN ${INTEGER_PRODUCTS} FLAGS -DPALLASITE_DOTPROD -march=armv8.2-a+dotprod)
endif()

check_cxx_symbol_exists(__x86_64__ "" IS_X86_64)
if(IS_X86_64)
  set(AVX2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 FLAGS -DPALLASITE_AVX2 ${AVX2} -mtune=haswell)
  add_kernels(avx512bw FLAGS -DPALLASITE_AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512 EXTENDS avx512bw OWN ${INTEGER_PRODUCTS} ${FLOAT_PRODUCTS} ${INTEGER_ATTENTION}
              FLAGS -DPALLASITE_VNNI -mavx512vnni)

  # The rest need GCC 11 or Clang 12, and an assembler of their time.
  check_cxx_compiler_flag(-mavxvnni COMPILER_IS_RECENT)
  check_cxx_source_compiles("int main() { asm(\"tilerelease; %{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0\" :); }" ASSEMBLER_IS_RECENT)
  if(COMPILER_IS_RECENT AND ASSEMBLER_IS_RECENT)
    add_kernels(avx_vnni EXTENDS avx2 OWN ${INTEGER_PRODUCTS} FLAGS -DPALLASITE_VNNI -mavxvnni)
    add_kernels(avx512_bf16 EXTENDS avx512 OWN ${NEWEST_PRODUCTS} FLAGS -DPALLASITE_BF16 -mavx512bf16 -mavx512vbmi)
    add_kernels(amx EXTENDS avx512_bf16 OWN ${NEWEST_PRODUCTS} FLAGS -DPALLASITE_AMX)
  endif()
endif()
