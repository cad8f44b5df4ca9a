# Languages, warnings and output folders. Sets RINGATTN_CUDA when the GPU back ends are built.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let every checkout of the project share one cache.
  foreach(language C CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER
        ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
  endforeach()
endif()

set(RINGATTN_CUDA OFF)
if(RINGATTN_WITH_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(RINGATTN_CUDA ON)
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
    endif()
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
    endif()
    if(NOT "${CMAKE_CUDA_ARCHITECTURES};" MATCHES "^([0-9]+[af]?(-real|-virtual)?;)+$")
      message(FATAL_ERROR "CUDAARCHS or CMAKE_CUDA_ARCHITECTURES is '${CMAKE_CUDA_ARCHITECTURES}', "
                          "but must list compute capabilities, as in '90-real;100'")
    endif()
    set(CMAKE_CUDA_STANDARD 20)
    # CMake would cache CUDAARCHS, and the next wheel from this folder would get the same GPUs.
    if(SKBUILD)
      unset(ENV{CUDAARCHS})
    endif()
    enable_language(CUDA)
    # Debian 12's CMake 3.25.1 does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  else()
    message(STATUS "No nvcc: building for the CPU alone")
  endif()
endif()

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers>")
if(RINGATTN_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror>")
endif()
add_link_options(LINKER:--as-needed)

# For code that holds no arithmetic.
set(RINGATTN_LIGHT_OPTIMIZATION -O1)
if(RINGATTN_SANITIZERS)
  set(RINGATTN_LIGHT_OPTIMIZATION -O0)
  add_compile_options(-fsanitize=${RINGATTN_SANITIZERS} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${RINGATTN_SANITIZERS})
endif()
