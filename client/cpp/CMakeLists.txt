ringattn_library(ringattn_client
  SOURCES client.cc direct_route.cc results.cc retry.cc routes.cc shared_memory.cc
          shared_route.cc
  PUBLIC ringattn_proto absl::statusor absl::time
  PRIVATE ringattn_link absl::strings absl::synchronization)
target_compile_options(ringattn_client PRIVATE ${RINGATTN_LIGHT_OPTIMIZATION})
target_include_directories(ringattn_client
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
add_library(ringattn::client ALIAS ringattn_client)
