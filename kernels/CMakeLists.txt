# The contract and the capability table, free of CUDA.
ringattn_library(ringattn_kernel_contract
  SOURCES capabilities.cc convert.cc cudnn/calls.cc embedded_ptx.cc hopper/work_plan.cc items.cc
          quantizer.cc tiles.cc
  PUBLIC absl::status absl::statusor absl::strings absl::str_format)
target_include_directories(ringattn_kernel_contract
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

ringattn_library(ringattn_kernels
  SOURCES device.cc cpu/attention.cc cpu/block_pool.cc cpu/device.cc cpu/merge.cc cpu/parallel.cc
          cpu/softmax.cc dispatch.cc host_memory.cc
  PUBLIC ringattn_kernel_contract PkgConfig::OpenBLAS absl::function_ref
  PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
set_source_files_properties(convert.cc cpu/attention.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(RINGATTN_CUDA)
  target_sources(ringattn_kernels PRIVATE
    cuda/device.cc cuda/elementwise.cu cuda/launch_plan.cc cuda/launches.cc cuda/narrow_copy.cu
    cuda/pass_end.cu cuda/runtime.cc cuda/span_lister.cc cuda/span_lists.cu)
  target_link_libraries(ringattn_kernels PUBLIC CUDA::cudart_static)
  target_compile_definitions(ringattn_kernels PUBLIC RINGATTN_CUDA)

  target_sources(ringattn_kernels PRIVATE
    portable/attention.cc portable/size_32.cu portable/size_64.cu portable/size_128.cu
    portable/size_256.cu cuda/matmul.cc unfused/attention.cc unfused/stages.cu
    sage/quantizer.cc
    cudnn/attention.cc cudnn/backend.cc cudnn/graph.cc cudnn/plans.cc cudnn/stages.cu
    cudnn/trial.cc)
  target_link_libraries(ringattn_kernels PRIVATE absl::cleanup CUDA::cublasLt ${CMAKE_DL_LIBS})
  add_subdirectory(hopper)

  # "90" is machine code and PTX, "90-real" the first alone, and "90-virtual" the second. PTX with a
  # letter, like "90a", suits no later generation. No GPU has the capability 0.
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^[0-9]+-virtual$" 0 OUTPUT_VARIABLE machine_code)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^.*([af]|[af]-virtual|-real)$" 0 OUTPUT_VARIABLE ptx)
  foreach(kind machine_code ptx)
    list(JOIN ${kind} "," ${kind})
    string(REGEX REPLACE "[^0-9,]" "" ${kind} "${${kind}}")
  endforeach()
  set_source_files_properties(cuda/device.cc
    PROPERTIES COMPILE_DEFINITIONS "RINGATTN_CUDA_CAPABILITIES=${machine_code}")
  set_source_files_properties(embedded_ptx.cc PROPERTIES COMPILE_DEFINITIONS "RINGATTN_PTX=${ptx}")
endif()

add_subdirectory(encoder)
