# What the coordinator and the worker have in common.
add_compile_options(${RINGATTN_LIGHT_OPTIMIZATION})

ringattn_library(ringattn_daemon
  SOURCES address.cc flags.cc introduction.cc log.cc process.cc secrets.cc wire.cc wire_mask.cc
  PUBLIC ringattn_cluster_proto ringattn_plan absl::statusor absl::strings absl::time
  PRIVATE absl::synchronization CLI11::CLI11 MPI::MPI_CXX PkgConfig::RapidJSON)
# It runs once, and CLI11 is slow to optimise.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(ringattn_daemon PUBLIC RINGATTN_VERSION="${PROJECT_VERSION}")
