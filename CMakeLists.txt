cmake_minimum_required(VERSION 3.25)

# The project's one version number is the Python package's.
set(version_file ${CMAKE_CURRENT_LIST_DIR}/client/python/ringattn/__init__.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_file})
file(STRINGS ${version_file} version REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" version "${version}")

if(SKBUILD AND RINGATTN_CLIENT_ONLY)
  project(ringattn VERSION ${version} LANGUAGES NONE)
  include(cmake/Wheel.cmake)
  return()
endif()

project(ringattn VERSION ${version} LANGUAGES C CXX)

option(RINGATTN_WITH_CUDA "Build the GPU back ends, if nvcc is found" ON)
option(RINGATTN_BUILD_TESTS "Build the tests" ON)
option(RINGATTN_WERROR "Treat warnings as errors" OFF)
option(RINGATTN_FUZZ "Link the fuzz targets with libFuzzer. It needs clang." OFF)
set(RINGATTN_SANITIZERS "" CACHE STRING "A value for -fsanitize=")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(kernels)
add_subdirectory(ringattn)
add_subdirectory(encoder)
add_subdirectory(proto)
add_subdirectory(daemon)
add_subdirectory(link)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(client/cpp)

if(SKBUILD)
  include(cmake/Wheel.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(RINGATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
