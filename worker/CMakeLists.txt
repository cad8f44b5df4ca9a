add_subdirectory(encoder)
add_subdirectory(bench)

ringattn_library(ringattn_gpus SOURCES gpus.cc PRIVATE ringattn_kernels absl::strings)

# These files hold no arithmetic, and gRPC's templates build much sooner.
add_compile_options(${RINGATTN_LIGHT_OPTIMIZATION})

ringattn_library(ringattn_rank
  SOURCES attend_task.cc bench_task.cc context_task.cc device_thread.cc encode_task.cc epoch.cc
          options.cc rank.cc session.cc task_runner.cc tensor_task.cc
          routes/door.cc routes/handover.cc routes/listener.cc routes/regions.cc
  PUBLIC ringattn ringattn_bench ringattn_daemon ringattn_encoder ringattn_gpus ringattn_link
         absl::synchronization)

add_executable(ringattn-worker main.cc)
target_link_libraries(ringattn-worker PRIVATE ringattn_rank)
