# What the coordinator and the worker have in common.
add_compile_options(${RINGATTN_LIGHT_OPTIMIZATION})

ringattn_library(ringattn_daemon
  SOURCES address.cc flags.cc introduction.cc log.cc process.cc secrets.cc wire.cc
  PUBLIC ringattn_cluster_proto ringattn_plan absl::statusor absl::strings absl::time
  PRIVATE absl::synchronization MPI::MPI_CXX)
target_compile_definitions(ringattn_daemon PUBLIC RINGATTN_VERSION="${PROJECT_VERSION}")
