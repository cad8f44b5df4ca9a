# The coordinator links nothing of CUDA's. It only moves bytes, so -O1 loses nothing and builds
# protobuf's and gRPC's templates much sooner.
add_compile_options(${RINGATTN_LIGHT_OPTIMIZATION})

ringattn_library(ringattn_coordination
  SOURCES access.cc attend_job.cc attend_request.cc batch_runner.cc batcher.cc bench_job.cc
          bench_request.cc context_jobs.cc context_request.cc contexts.cc demands.cc
          encode_job.cc encode_request.cc footprint.cc gang.cc handover.cc kserve.cc
          kserve_request.cc membership.cc memory_guard.cc metrics.cc placement.cc plan_job.cc
          plugin_config.cc precision.cc request_limits.cc routing.cc scheduler.cc sizing.cc
          switchboard.cc transfer_plan.cc
  PUBLIC ringattn_daemon ringattn_bench_proto ringattn_kserve_proto absl::synchronization
  PRIVATE prometheus-cpp::core)

add_executable(ringattn-coordinator
  call.cc call_server.cc cluster_service.cc heap.cc main.cc metrics_server.cc public_service.cc
  server.cc)
target_link_libraries(ringattn-coordinator
  PRIVATE ringattn_coordination civetweb::civetweb civetweb::civetweb-cpp gRPC::grpc++_reflection)
if(TARGET PkgConfig::jemalloc)
  target_link_libraries(ringattn-coordinator PRIVATE PkgConfig::jemalloc)
  set_source_files_properties(heap.cc PROPERTIES COMPILE_DEFINITIONS RINGATTN_JEMALLOC)
endif()
if(TARGET ringattn_health_proto)
  target_link_libraries(ringattn-coordinator PRIVATE ringattn_health_proto)
endif()
