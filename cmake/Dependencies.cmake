# Every third-party package. `./dev` installs them all, except the CUDA toolkit and NCCL.

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 2 CONFIG REQUIRED)
find_package(dlpack CONFIG REQUIRED)
find_package(Gloo CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(civetweb CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(Protobuf REQUIRED)
find_package(gRPC CONFIG REQUIRED)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED libxxhash)  # Only its header is used.
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)
pkg_check_modules(RapidJSON REQUIRED IMPORTED_TARGET RapidJSON)  # For its Unicode streams alone.
if(NOT RINGATTN_SANITIZERS)  # They bring their own allocator.
  pkg_check_modules(jemalloc REQUIRED IMPORTED_TARGET jemalloc)
endif()

if(RINGATTN_CUDA)
  find_package(CUDAToolkit REQUIRED)
  list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
  find_package(NCCL REQUIRED)
endif()

if(RINGATTN_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
endif()
