add_subdirectory(bench)

ringattn_library(ringattn_gpus SOURCES gpus.cc PRIVATE ringattn_kernels absl::strings)
ringattn_library(ringattn_topology SOURCES topology.cc PUBLIC ringattn PRIVATE absl::strings)

# These files hold no arithmetic, and gRPC's templates build much sooner.
add_compile_options(${RINGATTN_LIGHT_OPTIMIZATION})

ringattn_library(ringattn_rank
  SOURCES device_thread.cc epoch.cc options.cc peers.cc rank.cc session.cc routes/client_transfer.cc
          routes/data_port.cc routes/regions.cc tasks/attend_task.cc
          tasks/bench_task.cc tasks/context_task.cc tasks/encode_task.cc tasks/task_pacer.cc
          tasks/task_runner.cc tasks/tensor_task.cc task_streams.cc dialer.cc prefix_cache.cc
  PUBLIC ringattn ringattn_bench ringattn_daemon ringattn_encoder ringattn_gpus ringattn_link
         ringattn_topology absl::synchronization)

add_executable(ringattn-worker main.cc)
target_link_libraries(ringattn-worker PRIVATE ringattn_rank)
