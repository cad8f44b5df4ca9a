# The coordinator links nothing of CUDA's. It only moves bytes, so -O1 loses nothing and builds
# protobuf's and gRPC's templates much sooner.
add_compile_options(${RINGATTN_LIGHT_OPTIMIZATION})

ringattn_library(ringattn_coordination
  SOURCES cluster/faults.cc cluster/membership.cc cluster/roster.cc cluster/warnings.cc
          cluster/stream_pool.cc cluster/task_channel.cc jobs/attempt.cc
          jobs/attend_job.cc jobs/batch_runner.cc jobs/bench_job.cc jobs/client_transfer.cc
          jobs/context_jobs.cc jobs/encode_job.cc jobs/kserve_job.cc jobs/plan_job.cc jobs/report.cc
          jobs/row_owners.cc jobs/short_encode.cc jobs/transfer_plan.cc requests/attend_request.cc
          requests/bench_request.cc requests/block_mask_request.cc
          requests/context_request.cc requests/encode_request.cc
          requests/footprint.cc requests/kserve_request.cc requests/plugin_config.cc
          requests/request_limits.cc scheduling/backlog.cc scheduling/batcher.cc
          scheduling/contexts.cc scheduling/cost.cc scheduling/memory.cc scheduling/placement.cc
          scheduling/precision.cc scheduling/quota.cc scheduling/scheduler.cc scheduling/turns.cc
          server/access.cc server/call_guard.cc server/credentials.cc server/metrics.cc
          server/pollers.cc jobs/prefixed_batch.cc scheduling/prefixes.cc
  PUBLIC ringattn_daemon ringattn_bench_proto ringattn_kserve_proto absl::cord absl::synchronization
  PRIVATE absl::str_format OpenSSL::Crypto prometheus-cpp::core)

add_executable(ringattn-coordinator
  main.cc server/call.cc server/call_server.cc server/cluster_service.cc server/heap.cc
  server/metrics_server.cc server/public_service.cc server/server.cc server/tls.cc)
target_link_libraries(ringattn-coordinator
  PRIVATE ringattn_coordination civetweb::civetweb civetweb::civetweb-cpp gRPC::grpc++_reflection)
if(TARGET PkgConfig::jemalloc)
  target_link_libraries(ringattn-coordinator PRIVATE PkgConfig::jemalloc)
  set_source_files_properties(server/heap.cc PROPERTIES COMPILE_DEFINITIONS RINGATTN_JEMALLOC)
endif()
if(TARGET ringattn_health_proto)
  target_link_libraries(ringattn-coordinator PRIVATE ringattn_health_proto)
endif()
