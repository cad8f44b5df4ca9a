# Pure and free of CUDA, so that the coordinator can plan on a host without a GPU.
ringattn_library(ringattn_plan
  SOURCES plan/balance.cc plan/context_plan.cc plan/cost_model.cc plan/kept_blocks.cc plan/plan.cc
          plan/problem.cc plan/sage_policy.cc plan/sharding.cc plan/slices.cc plan/spec.cc
          plan/workspace.cc
  PUBLIC ringattn_kernel_contract absl::status absl::statusor
  PRIVATE absl::strings)
target_include_directories(ringattn_plan PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

ringattn_library(ringattn
  SOURCES all_to_all.cc context_executor.cc exchange.cc executor.cc paced_kernel.cc quantization.cc
          rank.cc rates.cc staging.cc timeline.cc
          transports/gloo.cc transports/links.cc transports/shared_gpu.cc transports/transport.cc
  PUBLIC ringattn_plan ringattn_kernels
  PRIVATE absl::strings absl::synchronization absl::str_format gloo Threads::Threads ${CMAKE_DL_LIBS})

if(RINGATTN_CUDA)
  target_sources(ringattn PRIVATE
    transports/nccl.cc transports/peer_copy.cc transports/shared_inbox.cc transports/transfer_stream.cc)
  target_link_libraries(ringattn PRIVATE absl::time NCCL::nccl rt)
endif()

# What users link, as ringattn::ringattn: one shared library, which exposes abseil alone.
add_library(ringattn_shared SHARED ring.cc)
add_library(ringattn::ringattn ALIAS ringattn_shared)
set_target_properties(ringattn_shared PROPERTIES
  OUTPUT_NAME ringattn EXPORT_NAME ringattn
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(ringattn_shared PUBLIC cxx_std_20)
target_link_libraries(ringattn_shared PUBLIC absl::status absl::statusor PRIVATE ringattn)
if(NOT RINGATTN_SANITIZERS)  # Their runtime is in the program.
  target_link_options(ringattn_shared PRIVATE LINKER:--no-undefined)
endif()
target_include_directories(ringattn_shared PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>)

add_subdirectory(binding)
